"use strict";
// Text only ever enters the page through textContent.
const data = JSON.parse(document.getElementById("data").textContent);
const [method, order, list, tip] = ["method", "order", "list", "tip"].map((id) => document.getElementById(id));

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function acceptanceLength(lengths) {
  return lengths.reduce((total, length) => total + length, 0) / lengths.length;
}

function drawAnswer(parent, pieces, confidence, lengths, rejected, forgiven) {
  let at = 0;
  function token(kind, story) {
    const span = add(parent, "span", pieces[at], kind);
    span.classList.toggle("line-break", pieces[at].startsWith("\n"));
    const author = kind === "forgiven" ? "The target was made to take" : "The target wrote";
    span.dataset.tip = `${story}\n${author} ${JSON.stringify(pieces[at])}\nIts confidence: ${confidence[at]}%`;
    at += 1;
  }
  token("own", "From the prefill");
  lengths.forEach((length, round) => {
    for (let draft = 1; draft < length; draft += 1) {
      if (forgiven.includes(at)) token("forgiven", `Draft ${draft} was refused by the lossless rule, and forgiven`);
      else token("accepted", `Draft ${draft} was accepted`);
    }
    if (rejected[round] === null) token("own", "No draft was rejected here");
    else token("corrected", `Rejected draft: ${JSON.stringify(rejected[round])}`);
  });
}

// The slider's last stop shows the whole answer, and a step forward from there starts again.
function drawStepper(parent, answer, lengths, rejected) {
  const whole = lengths.length;
  const [back, slider, next, story] = ["button", "input", "button", "output"].map((tag) => add(parent, tag));
  Object.assign(slider, { type: "range", min: 0, max: whole, ariaLabel: "Round" }).value = whole;
  Object.assign(back, { textContent: "\u2190", ariaLabel: "Previous round" });
  Object.assign(next, { textContent: "\u2192", ariaLabel: "Next round" });
  function show(round) {
    slider.value = round;
    answer.classList.toggle("stepping", round < whole);
    story.textContent = "Whole answer";
    if (round === whole) return;
    const first = lengths.slice(0, round).reduce((total, length) => total + length, 1);
    const end = first + lengths[round];
    Array.from(answer.children).forEach((span, at) => {
      span.classList.toggle("now", first <= at && at < end);
      span.classList.toggle("later", at >= end);
    });
    const miss = rejected[round] === null ? "" : `, ${JSON.stringify(rejected[round])} rejected`;
    if (miss) answer.children[end - 1].dataset.rejected = rejected[round];
    story.textContent = `Round ${round + 1} of ${whole}: ${lengths[round] - 1} accepted${miss}`;
  }
  slider.oninput = () => show(slider.valueAsNumber);
  back.onclick = () => show((slider.valueAsNumber + whole) % (whole + 1));
  next.onclick = () => show((slider.valueAsNumber + 1) % (whole + 1));
  show(whole);
}

function draw() {
  const outputs = data.methods[method.value].outputs.map((output, index) => [index + 1, ...output]);
  outputs.sort((a, b) => order.value * ((acceptanceLength(a[3]) || 0) - (acceptanceLength(b[3]) || 0)));
  const articles = document.createDocumentFragment();
  for (const [number, prompt, answer, lengths, rejected, forgiven] of outputs) {
    const [text, category] = data.prompts[prompt];
    const [pieces, confidence, loops, copied] = data.answers[answer];
    const article = add(articles, "article");
    const length = lengths.length ? `acceptance length ${acceptanceLength(lengths).toFixed(2)}` : "no rounds";
    add(article, "strong", `Prompt ${number}${category ? ` (${category})` : ""}: ${length}`);
    if (copied) add(article, "span", `, ${copied}`);
    if (loops) add(article, "strong", ", loops", "loops");
    if (text.length > 200) {
      const whole = add(article, "details");
      add(whole, "summary", `${Array.from(text).slice(0, 160).join("")}\u2026`);
      add(whole, "div", text, "prompt");
    } else add(article, "p", text, "prompt note");
    const stepper = add(article, "div", "", "stepper note");
    const shown = add(article, "div", "", "answer");
    drawAnswer(shown, pieces, confidence, lengths, rejected, forgiven);
    if (lengths.length) drawStepper(stepper, shown, lengths, rejected);
  }
  list.replaceChildren(articles);
}

document.addEventListener("pointerover", ({ target, clientX, clientY }) => {
  tip.hidden = !target.dataset?.tip;
  if (tip.hidden) return;
  Object.assign(tip, { textContent: target.dataset.tip }).style.left = "0";
  const below = clientY + 20 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(0, Math.min(clientX, document.documentElement.clientWidth - tip.offsetWidth))}px`;
  tip.style.top = `${below ? clientY + 20 : clientY - 12 - tip.offsetHeight}px`;
});
data.methods.forEach(({ name }, index) => method.add(new Option(name, index)));
method.value = data.first;
method.onchange = order.onchange = draw;
draw();

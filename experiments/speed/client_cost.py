"""What `mtpsim measure` itself adds to a measured time, against a stand-in that writes at a known rate.

python -m experiments.speed.client_cost --concurrency 256 --rate 10000
"""

import asyncio
import json
import multiprocessing
import socket
import tempfile

import typer

import mtpsim

TOKENS = 128
WAVES = 5
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = (
    b'{"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1800000000,"model":"m",'
    b'"choices":[{"index":0,"delta":{"content":" w%d"},"logprobs":null,"finish_reason":null,"token_ids":null}],'
    b'"usage":{"prompt_tokens":50,"total_tokens":50,"completion_tokens":%d}}'
)


def event(data: bytes) -> bytes:
    body = b"data: " + data + b"\n\n"
    return b"%x\r\n%s\r\n" % (len(body), body)


def serve(listener: socket.socket, concurrency: int, rate: int) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """As vLLM does without a drafter, which is the most work for a client: an event for each token."""
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if head.startswith(b"get"):
            models = {"data": [{"id": "m", "owned_by": "vllm"}]}
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(models).encode())
        else:
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            writer.write(STREAM)
            clock = asyncio.get_running_loop().time
            started = clock()
            for token in range(1, TOKENS + 1):
                await asyncio.sleep(started + token * concurrency / rate - clock())
                writer.write(event(TOKEN % (token, token)))
            writer.write(event(b'{"choices": [{"finish_reason": "length"}]}') + b"0\r\n\r\n")
        writer.close()

    async def forever() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=4 * concurrency)).serve_forever()

    asyncio.run(forever())


def main(concurrency: int = 64, rate: int = 5000) -> None:
    """`rate` is in tokens a second, over all requests."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as out:
        server = multiprocessing.Process(target=serve, args=(listener, concurrency, rate), daemon=True)
        server.start()
        prompts = [f"prompt {number}" for number in range(WAVES * concurrency)]
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        run = mtpsim.measure(address, prompts, concurrency=concurrency, drafter="plain", max_new_tokens=TOKENS, out=out)
        server.terminate()
    speed = run.summary["load"][0]["tokens_per_second"]
    added = speed and 1 - speed / rate
    result = {"format": 1, "concurrency": concurrency, "served": rate, "measured": speed}
    print(json.dumps(result | {"share_of_the_time_added": added}, indent=2))


if __name__ == "__main__":
    typer.run(main)

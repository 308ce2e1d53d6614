"""A few prompts for mtpsim to try things on, before it measures."""

# Model-written, and in no evaluation set.
TRIAL_PROMPTS = (
    "What should a beginner know before keeping bees?",
    "Write a Python function that groups a list of file names by their extension.",
    "A bakery packs 12 rolls in a tray and bakes 17 trays. It sells 150 rolls. How many are left?",
    "Put this notice in simpler words: The Harlow Street footbridge will be closed from 3 March while engineers "
    "replace its handrails and lighting. Walkers should cross at Mill Lane, where a temporary ramp has been built for "
    "wheelchairs and prams. The council expects the work to take nine weeks.",
)


# For telling close readings of a published head apart.
MANY_TRIAL_PROMPTS = (
    *TRIAL_PROMPTS,
    "Why do bridges have gaps in their decks?",
    "Give me a plan for learning to juggle in a month.",
    "Write a short note to a neighbour whose parcel was left at my door.",
    "How does a lock on a canal raise a boat?",
    "Write a JavaScript function that turns a number of seconds into hours and minutes.",
    "Write a SQL query for the five customers with the most late invoices.",
    "Write a shell script that deletes log files older than a week.",
    "A tank holds 840 litres and loses 35 litres an hour. When is it a quarter full?",
    "Three friends share a bill of 96 dollars, and one pays twice as much as each of the others. What does each pay?",
    "Tell a short story about a ferry that arrives a day early.",
    "Compare wool and cotton as fabrics for winter socks.",
    "Explain to a child what a compost heap does.",
)

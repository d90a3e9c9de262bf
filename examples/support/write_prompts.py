"""Writes prompts.jsonl, and unseen.jsonl, whose topics and wording the first does not have."""

import json
from itertools import product
from pathlib import Path
from random import Random

TOPICS = """
late delivery, missing parcel, broken screen, wrong size, lost password, double charge,
slow refund, expired coupon, noisy fan, dead battery, cancelled flight, dirty room, cold pizza,
leaking bottle, locked account, unclear invoice, faulty charger, torn jacket, weak signal,
missed appointment, stolen card, frozen app, scratched table, long queue, rude driver,
higher price, empty box, jammed printer, cracked mug, forgotten username, delayed train,
unwanted subscription, stale bread, loose handle, blurry camera, failed payment, wilted plant,
changed address, flat tyre, stuck zipper
"""
UNSEEN_TOPICS = """
bent key, silent speaker, rusty bicycle, misprinted ticket, melted cake, wobbly chair,
blocked email, dented fridge, faded carpet, stopped watch, mislaid suitcase, dripping tap
"""
REQUESTS = (
    "Reply to a customer about their {}.",
    "Write a support message about a customer's {}.",
    "A customer complains about their {}. Answer them.",
    "Help a customer who wrote about their {}.",
)
UNSEEN_REQUESTS = ("One of our clients is upset over their {}. What do you tell them?",)
# Of each rule's three wordings, the last is for unseen.jsonl.
WORDINGS = {
    "mention": ('Include the word "{}".', 'Use the word "{}".', 'The word "{}" must appear.'),
    "opening": ('Begin with "{}".', 'Start with the word "{}".', 'Your first word must be "{}".'),
    "short": ("Use at most {} words.", "Keep it to {} words.", "Do not go over {} words."),
    "no-commas": ("Do not use commas.", "Use no commas.", "Commas are not allowed."),
    "question": ("End with a question.", "Finish by asking a question.", "Close on a question."),
    "exclamation": (
        "End with an exclamation mark.",
        "Finish with an exclamation mark.",
        "The last character must be an exclamation mark.",
    ),
    "quoted": (
        "Wrap your reply in double quotes.",
        "Put the whole reply in quotation marks.",
        "Surround all of it with double quotes.",
    ),
    "lowercase": ("Write only in lowercase.", "Use no capital letters.", "Keep it all lowercase."),
}
VALUES = {
    "mention": ("sorry", "today", "team", "please", "happy"),
    "opening": ("Hello", "Thanks", "Sorry", "Dear"),
    "short": ("20", "25"),
}


def write(name: str, topics: str, requests: tuple[str, ...], wordings: slice) -> None:
    rng = Random(0)
    with Path(__file__).with_name(name).open("w") as file:
        for topic, request, rule in product(map(str.strip, topics.split(",")), requests, WORDINGS):
            value = rng.choice(VALUES.get(rule, ("",)))
            prompt = f"{request.format(topic)} {rng.choice(WORDINGS[rule][wordings]).format(value)}"
            row = {"prompt": prompt, "rule": rule, "value": value, "topic": topic.split()[-1]}
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    write("prompts.jsonl", TOPICS, REQUESTS, slice(2))
    write("unseen.jsonl", UNSEEN_TOPICS, UNSEEN_REQUESTS, slice(2, None))

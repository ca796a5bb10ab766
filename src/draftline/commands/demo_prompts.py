"""The demo's prompts: a few kinds of question, each asked about many things."""

import random
from typing import NamedTuple


class Prompt(NamedTuple):
    kind: str
    text: str


# For each kind: the forms of its question, and the subjects that fill them.
_KINDS = {
    "explain": (
        ("Explain {} in simple terms.", "What should a beginner know about {}?", "Give three facts about {}."),
        "photosynthesis, gravity, the water cycle, inflation, vaccines, black holes, plate tectonics, democracy, "
        "electric cars, the immune system, solar power, evolution, the printing press, coral reefs, compound interest, "
        "machine learning, volcanoes, the Roman Empire, ocean tides, recycling, DNA, earthquakes, the internet, "
        "honey bees, supply and demand, the seasons, sound waves, rainforests, encryption, the human heart, "
        "glaciers, jazz, magnets, the Moon, antibiotics, chess, wind turbines, the Renaissance, deserts, sleep",
    ),
    "code": (
        ("Write a Python function that {}.", "Write a JavaScript function that {}.", "Show Python code that {}."),
        "reverses a string, checks whether a number is prime, adds up a list of numbers, finds the largest number in "
        "a list, counts the vowels in a word, removes duplicates from a list, computes a factorial, checks whether a "
        "word is a palindrome, sorts a list of names, merges two sorted lists, converts Celsius to Fahrenheit, counts "
        "the words in a sentence, returns the even numbers of a list, computes the average of a list, flattens a "
        "nested list, finds the greatest common divisor, reads a text file line by line, prints a multiplication "
        "table, computes the area of a circle, capitalises every word, swaps two variables, checks for a leap year, "
        "performs a binary search, returns the first ten square numbers, finds the shortest word in a list, "
        "transposes a matrix, sums the digits of a number, converts a number to binary, rolls two dice, "
        "checks whether two words are anagrams",
    ),
    "advice": (
        ("How do I {}?", "Give me some tips on how to {}.", "List the steps to {}."),
        "bake bread, prepare for a job interview, save money, learn a new language, grow tomatoes, train for a 5 km "
        "run, write a cover letter, plan a weekend trip, sleep better, fix a flat bicycle tyre, study for an exam, "
        "make a pot of tea, give a good presentation, keep a kitchen clean, take better photographs, start a small "
        "business, look after a puppy, cook rice, read more books, organise my desk, paint a wall, learn the guitar, "
        "make new friends, write a short story, choose a laptop, reduce stress, pack a suitcase, make pancakes, "
        "manage my time, back up my files",
    ),
}
_SUMS = (
    "A shelf holds {} books, and {} more are added. How many books are on it now?",
    "A farmer has {} eggs and sells {} of them. How many are left?",
    "A train travels {} km each hour. How far does it go in {} hours?",
    "A ticket costs ${}. How much do {} tickets cost?",
)


def make_prompts(count: int) -> list[Prompt]:
    """`count` prompts, the same every time. Sums make up the number."""
    prompts = []
    for kind, (forms, subjects) in _KINDS.items():
        for subject in subjects.split(", "):
            prompts += [Prompt(kind, form.format(subject)) for form in forms]
    generator = random.Random(0)
    while len(prompts) < count:
        form = generator.choice(_SUMS)
        prompts.append(Prompt("sums", form.format(generator.randint(12, 90), generator.randint(2, 11))))
    generator.shuffle(prompts)
    return prompts[:count]

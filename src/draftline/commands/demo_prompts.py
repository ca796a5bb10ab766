"""The demo's prompts, which ask for a small Python class with two attributes.

The job is narrow on purpose, so that a CPU can teach it in minutes. The answers follow a formula, most of which is not
in the prompt, so n-gram drafting gains little. No class name or attribute name is in two of the three sets.
"""

from itertools import cycle
from typing import NamedTuple


class Prompt(NamedTuple):
    """One request."""

    kind: str  # names its wording
    text: str


# Shorter than the target's default one, which would be a quarter of every document's tokens.
SYSTEM_MESSAGE = "Reply with code only."

_WORDINGS = {
    "attributes": "Write a Python class {} with attributes {} and {}.",
    "getters": "Write a Python class {} with getters for {} and {}.",
    "stores": "Write a Python class {} that stores {} and {}.",
}

# Each entry is a class's name and its two attributes.
TRAINING_CLASSES = """
    Book title author, Car make year, Student name grade, Invoice number total, Planet mass radius, Song artist length,
    Dog breed age, City country population, Account owner balance, Movie director rating, Employee role salary,
    Product label price, Rectangle width height, Flight origin destination, Sensor unit value, Task deadline priority,
    User username email, Order item quantity, Recipe ingredients servings, Team coach score, Laptop brand memory,
    Hotel address stars, Ticket seat fare, Message sender text, Patient doctor diagnosis, Course teacher credits,
    Event date venue, Server host port, File path size, Photo caption resolution, Bicycle gears color,
    Tree species diameter, Player nickname level, Game genre platform, Room floor capacity, Parcel weight recipient,
    Loan amount interest, Stock symbol shares, Contact phone company, Article headline body, Comment content likes,
    Project budget manager, Meeting topic agenda, Train route speed, Bird wingspan habitat, Phone model storage,
    Shop location revenue, Coupon code discount, Payment method currency, Review reviewer verdict, Album band tracks,
    Painting painter style, Museum curator exhibits, Garden area plants, River source depth, Mountain elevation region,
    Island coastline climate, Bridge span material, Engine power fuel, Battery voltage charge, Camera lens zoom,
    Printer ink pages, Router network channel, Session token expiry, Request url headers, Response status payload,
    Node key parent, Edge start end, Circle center circumference, Triangle base angle, Matrix rows columns,
    Card suit rank, Monster health damage, Weapon strength durability, Quest goal reward, Pizza crust toppings,
    Coffee roast flavor, Wine grape vintage, Cake layers frosting, Shirt fabric sleeve, Shoe heel sole,
    Chair legs cushion, Lamp bulb brightness, Clock hour minute, Calendar month day, Note subject tags,
    Folder files permissions, Database engine tables, Query filters limit, Job command schedule, Worker queue state,
    Alert severity reason, Report summary findings, Survey questions responses, Exam marks duration,
    School principal district, Library shelves members, Hospital beds wards, Pharmacy medicines license,
    Farm crops acres, Horse rider stable, Cat fur temperament, Fish fins tank, Flower petals scent,
    Forest trees wildlife, Weather temperature humidity, Storm wind pressure, Star luminosity distance,
    Atom protons neutrons, Molecule formula bonds, Ship captain cargo, Truck load mileage, Bus driver stops,
    Airport terminals runways, Passport holder nationality, Visa applicant category, Contract parties terms,
    Policy premium coverage, Customer history loyalty, Supplier catalog reliability, Warehouse inventory zone,
    Restaurant cuisine chef, Menu dishes drinks, Podcast episodes listeners, Newsletter editor subscribers,
    Website domain visitors, Repository branch commits, Package version dependencies
"""
VALIDATION_CLASSES = """
    Guitar strings tuning, Volcano crater eruptions, Tenant lease rent, Robot joints firmware, Poem stanzas rhyme,
    Auction bid seller, Tent poles canopy, Election candidates turnout
"""
TEST_CLASSES = """
    Satellite orbit altitude, Vaccine dose manufacturer, Elevator direction occupants, Lighthouse keeper beam,
    Donation donor purpose, Workout exercise repetitions, Telescope aperture mount, Castle towers ruler,
    Keyboard layout switches, Glacier thickness velocity, Mortgage lender deposit, Violin maker bow,
    Beehive queen honey, Puzzle pieces difficulty, Tournament rounds winner, Thermostat mode target,
    Backpack pockets volume, Lecture speaker slides, Candle wax wick, Drone pilot range, Fossil era site
"""


def make_prompts(classes: str) -> list[Prompt]:
    """A prompt for each entry of `classes`. The wordings take turns."""
    prompts = []
    for entry, kind in zip(classes.split(","), cycle(_WORDINGS)):
        text = _WORDINGS[kind].format(*entry.split())
        prompts.append(Prompt(kind, text))
    return prompts

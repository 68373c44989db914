"""The built-in rows of the recipe `extract`: invented restaurants, described by a program in model-written phrases."""

import random
from typing import Any

INSTRUCTION = (
    "Describe the restaurant as one JSON object with the keys name, type, food, price, area, rating and "
    'family_friendly. The price is "cheap", "moderate" or "expensive", the rating is a number, and family_friendly is '
    "true or false. Write only the JSON."
)

# A name is one of each list's words. Every fourth word is kept for the held-out restaurants.
FIRST_WORDS = (
    *("Amber", "Copper", "Velvet", "Silver", "Crooked", "Hungry", "Sleepy", "Painted", "Rusty", "Merry", "Wild"),
    *("Hidden", "Salty", "Lucky", "Quiet", "Brass", "Dancing", "Purple", "Humble", "Frosty", "Jolly", "Iron"),
    *("Smoky", "Wooden", "Crimson", "Gentle", "Misty", "Sunny", "Marble", "Roaring", "Tiny", "Emerald"),
)
SECOND_WORDS = (
    *("Otter", "Kettle", "Lantern", "Heron", "Ladle", "Barrel", "Fox", "Anchor", "Thistle", "Spoon", "Badger"),
    *("Orchard", "Compass", "Goose", "Pepper", "Willow", "Oven", "Sparrow", "Acorn", "Table", "Walrus", "Fig"),
    *("Candle", "Pony", "Basket", "Falcon", "Olive", "Hammer", "Tulip", "Whale", "Chimney", "Rabbit"),
)
VALUES: dict[str, tuple[Any, ...]] = {
    "type": ("pub", "cafe", "bistro", "diner", "tavern", "canteen"),
    "food": ("Italian", "Thai", "Mexican", "Greek", "Indian", "Korean", "French", "Turkish", "Spanish", "Japanese"),
    "price": ("cheap", "moderate", "expensive"),
    "area": ("Northgate", "Riverside", "Westfield", "Hillcrest", "Eastbrook", "Kingsbury", "Lakeside", "Southbank"),
    "rating": (1, 2, 3, 4, 5),
    "family_friendly": (True, False),
}
OPENINGS = ("{name} is a {type}.", "There is a {type} called {name}.", "Try {name}, a local {type}.")
SENTENCES = (
    ("It serves {food} food.", "The menu is {food}.", "Its cooks make {food} dishes."),
    ("Meals there are {price}.", "Its price range is {price}.", "Guests call the prices {price}."),
    ("You will find it in {area}.", "It stands in {area}.", "It is located in {area}."),
    ("Guests rate it {rating} out of 5.", "It has a rating of {rating}.", "Reviews give it a {rating}-star score."),
)
ON_FAMILIES = {
    True: ("Children are welcome.", "It is family friendly.", "It is a good place to bring the kids."),
    False: ("It is for adults only.", "It is not family friendly.", "Children are not allowed."),
}


def restaurant_rows(count: int, *, held_out: bool) -> list[dict[str, Any]]:
    """Rows with a chat `prompt` and a `ground_truth` of seven fields. They are the same on every call.

    The name of a `held_out` restaurant shares no word with the name of any other.
    """
    rng = random.Random(int(held_out))
    name_parts = [
        [word for index, word in enumerate(words) if (index % 4 == 3) == held_out]
        for words in (FIRST_WORDS, SECOND_WORDS)
    ]
    rows = []
    for _ in range(count):
        name = " ".join(rng.choice(words) for words in name_parts)
        truth = {"name": name} | {key: rng.choice(values) for key, values in VALUES.items()}
        prompt = f"{describe(truth, rng)}\n\n{INSTRUCTION}"
        rows.append({"prompt": [{"role": "user", "content": prompt}], "ground_truth": truth})
    return rows


def describe(restaurant: dict[str, Any], rng: random.Random) -> str:
    """An opening with the name, and then a sentence for each other field, in a random order."""
    sentences = [rng.choice(wordings) for wordings in (*SENTENCES, ON_FAMILIES[restaurant["family_friendly"]])]
    rng.shuffle(sentences)
    return " ".join([rng.choice(OPENINGS), *sentences]).format_map(restaurant)

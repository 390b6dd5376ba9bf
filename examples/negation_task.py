"""Generates the task: who likes A and B but not C? Three vocabularies share no attribute."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


TRAINING = _words("""
    apples, bananas, cherries, grapes, lemons, mangoes, peaches, plums, carrots, onions, potatoes,
    spinach, bread, cheese, honey, noodles, rice, soup, pizza, pancakes, coffee, tea, milk, cider,
    tennis, soccer, rugby, golf, boxing, rowing, skiing, swimming, cycling, archery, fencing, judo,
    cats, dogs, horses, rabbits, owls, whales, foxes, turtles, bees, wolves, goats, penguins, piano,
    violin, drums, flute, guitar, trumpet, jazz, opera, blues, chess, poker, puzzles, knitting,
    painting, pottery, sewing, baking, camping, fishing, hiking, mountains, rivers, deserts,
    forests, islands, castles, museums, bridges, trains, boats, trucks, rockets, history, physics,
    poetry, algebra, biology, roses, tulips, oaks, rain, snow, thunder, silver, marble, velvet,
    ice cream, board games, hot springs, science fiction, rock climbing, olive oil, street food,
    bird watching, origami, kayaks, pretzels, marmalade, saxophones, calligraphy, hedgehogs,
    avocados, lighthouses
""")
VALIDATION = _words("""
    pears, figs, garlic, beans, butter, waffles, lemonade, cocoa, hockey, cricket, surfing, karate,
    sheep, eagles, dolphins, frogs, harp, banjo, reggae, dominoes, weaving, gardening, canyons,
    lakes, temples, tractors, geology, lilies, fog, copper, silk, fairy tales, maple syrup,
    road trips, artichokes, badgers, accordions, tapestries, volcanoes, crosswords
""")
UNSEEN = _words("""
    oranges, melons, strawberries, tomatoes, mushrooms, cabbage, yogurt, sushi, curry, chocolate,
    wine, espresso, baseball, volleyball, sailing, wrestling, skating, yoga, tigers, elephants,
    ducks, sharks, camels, butterflies, cello, clarinet, ballet, disco, bingo, photography,
    carpentry, juggling, beaches, caves, glaciers, libraries, windmills, helicopters, submarines,
    astronomy, chemistry, philosophy, orchids, bamboo, rainbows, bronze, leather, comic books,
    peanut butter, theme parks, flea markets, ghost stories, zucchini, flamingos, ukuleles,
    embroidery, dumplings, walruses, scooters, fireworks
""")
LIKES = 6  # attributes per document
GROUP = LIKES - 1
WORDINGS = (
    "who likes {0} but not {1}?",
    "who likes {0} but does not like {1}?",
    "who does not like {1} but likes {0}?",
)


class Query(NamedTuple):
    wanted: tuple[str, ...]
    unwanted: tuple[str, ...]

    def text(self, rng: random.Random) -> str:
        wanted, unwanted = " and ".join(self.wanted), " or ".join(self.unwanted)
        return (
            rng.choice(WORDINGS).format(wanted, unwanted)
            if wanted
            else f"who does not like {unwanted}?"
        )

    def holds_for(self, likes: list[str]) -> bool:
        return set(self.wanted) <= set(likes) and set(self.unwanted).isdisjoint(likes)


class Task(NamedTuple):
    queries: list[str]
    documents: list[str]
    relevant: Tensor  # [queries, documents]


def _likes(
    rng: random.Random, vocabulary: list[str], has: list[str], lacks: list[str]
) -> list[str]:
    others = [word for word in vocabulary if word not in has and word not in lacks]
    return rng.sample(has + rng.sample(others, LIKES - len(has)), LIKES)


def _document(rng: random.Random, likes: list[str]) -> str:
    return f"member {rng.randrange(1000)} likes {', '.join(likes)}."


def training_pairs(seed: int) -> Iterator[dict[str, str]]:
    """Queries with one relevant document each, without end, in groups of `GROUP`.

    A group's documents all have A and B, and each lacks a different one of five more attributes,
    which its query rules out. So in a batch of whole groups every query has four hard negatives.
    """
    rng = random.Random(seed)
    while True:
        a, b, spare, *others = rng.sample(TRAINING, 3 + GROUP)
        for lacked in others:
            likes = [word for word in (a, b, *others) if word != lacked]
            unwanted = [lacked, spare][: rng.choice((1, 2))]
            rng.shuffle(likes)
            rng.shuffle(unwanted)
            query = Query((a, b), tuple(unwanted))
            yield {"query": query.text(rng), "document": _document(rng, likes)}


def generate(
    rng: random.Random, vocabulary: list[str], count: int, each: int, negation_only: bool = False
) -> Task:
    """`count` queries, and 4 * `each` documents made for each: one in four is relevant to it.

    Every other query rules out a second attribute. Two documents in four have A, B and one that is
    ruled out, and the last has only one of A and B. Relevance is then worked out for every pair.
    """
    queries, people = [], []
    for n in range(count):
        a, b, *out = rng.sample(vocabulary, 3 + n % 2)
        queries.append(Query(() if negation_only else (a, b), tuple(out)))
        for _ in range(each):
            one, other = rng.sample([a, b], 2)
            kinds: Any = (
                ([a, b], out),
                ([a, b, out[0]], []),
                ([a, b, out[-1]], []),
                ([one], [other, *out]),
            )
            people += [_likes(rng, vocabulary, *kind) for kind in kinds]
    rng.shuffle(people)
    documents = [_document(rng, likes) for likes in people]
    relevant = torch.tensor([[query.holds_for(likes) for likes in people] for query in queries])
    return Task([query.text(rng) for query in queries], documents, relevant)

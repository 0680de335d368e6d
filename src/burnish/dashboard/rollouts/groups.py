"""A group as a page shows it: the prompt once, and a card for each distinct reply."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean
from typing import Any

from burnish.dashboard.rollouts.episodes import Episode
from burnish.dashboard.rollouts.filters import Digest, Filters, digests_of
from burnish.dashboard.rollouts.transcript import Entry, Transcript, entries_of, transcript_of


@dataclass(frozen=True)
class Card:
    episode: Episode
    digest: Digest
    transcript: Transcript
    copies: int
    is_match: bool

    @property
    def advantage(self) -> float:
        return fmean(self.episode.advantages)

    @property
    def tone(self) -> str:
        if self.digest.is_unscored:
            return "warning"
        return "good" if self.advantage > 0 else "bad" if self.advantage < 0 else "neutral"

    def notes(self, turn: int | None) -> dict[str, float]:
        """A turn's own figures, where credit is given turn by turn."""
        figures = {"reward": self.episode.per_turn, "advantage": self.episode.advantage}
        return {
            name: values[turn]
            for name, values in figures.items()
            if isinstance(values, list) and turn is not None and turn < len(values)
        }


@dataclass(frozen=True)
class Group:
    step: int
    number: int
    task: str | int
    environment: str | None
    input: Any
    prompt: list[Entry]
    cards: list[Card]  # the highest reward first
    leader: Card | None  # to which the group owes its place, in an order of rank
    episodes: int
    matches: int
    left_out: int  # episodes without a card
    rewards: list[float]
    reach: float  # the largest advantage, up or down
    varying: set[str]  # the metrics that tell its replies apart

    @property
    def mean_reward(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None

    @property
    def is_flat(self) -> bool:
        return self.cards[0].digest.spread == "flat"


def group_of(step: int, episodes: Sequence[Episode], filters: Filters, most_cards: int) -> Group:
    every = sorted(_cards(episodes, filters), key=_by_reward)
    matching = [card for card in every if card.is_match]
    leader = min(matching, key=lambda card: filters.rank(card.digest), default=None)

    def need(place: int) -> tuple[bool, bool, int]:
        """Where not all fit: what was asked for, then the best and the worst."""
        card = every[place]
        return card is not leader, not card.is_match, min(place, len(every) - 1 - place)

    shared = _shared_opening([card.transcript.opening for card in every])
    kept = [every[place] for place in sorted(sorted(range(len(every)), key=need)[:most_cards])]
    cards = [_after(len(shared), card) for card in kept]
    names = {name for episode in episodes for name in episode.metrics}
    measured = [episode.metrics for episode in episodes if episode.metrics]
    return Group(
        step=step,
        number=episodes[0].group,
        task=episodes[0].task,
        environment=episodes[0].environment,
        input=episodes[0].input,
        prompt=shared or entries_of(episodes[0].input),
        cards=cards,
        leader=cards[kept.index(leader)] if leader and filters.is_ranked else None,
        episodes=len(episodes),
        matches=sum(card.copies for card in matching),
        left_out=len(episodes) - sum(card.copies for card in cards),
        rewards=[episode.reward for episode in episodes if episode.reward is not None],
        reach=max(abs(card.advantage) for card in every),
        varying={name for name in names if len({one.get(name) for one in measured}) > 1},
    )


def _cards(episodes: Sequence[Episode], filters: Filters) -> list[Card]:
    alike = defaultdict(list)
    for episode, digest in zip(episodes, digests_of(episodes), strict=True):
        alike[episode.model_dump_json(), digest].append(episode)
    return [
        Card(same[0], digest, transcript_of(same[0]), len(same), bool(filters.passing([digest])))
        for (_, digest), same in alike.items()
    ]


def _by_reward(card: Card) -> tuple[bool, float, bool, float, int]:
    reward = card.episode.reward
    return reward is None, -(reward or 0), not card.is_match, -card.advantage, -card.copies


def _shared_opening(openings: list[list[Entry]]) -> list[Entry]:
    places = zip(*filter(None, openings), strict=False)
    return [same[0] for same in takewhile(lambda entries: len(set(entries)) == 1, places)]


def _after(shared: int, card: Card) -> Card:
    own = card.transcript.opening[shared:]
    return replace(card, transcript=replace(card.transcript, opening=own))

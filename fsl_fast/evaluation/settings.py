"""The settings of a comparison: the shape of the episodes in each column of its table."""

from typing import Any, NamedTuple

import numpy as np

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.deals import usable_counts
from fsl_fast.datasets.evaluation_sampler import DEFAULT_QUERY, EvaluationSampler, Size
from fsl_fast.evaluation.contenders import one_or_several
from fsl_fast.evaluation.setup import EVERY, EvaluationSetup

USUAL_SHOTS = (1, 5)
# The protocol of CoOp (Zhou et al., 2022), which tests on all classes at once.
ALL_WAY_SHOTS = (1, 2, 4, 8, 16)
ALL_WAY_EPISODES = 3


class Setting(NamedTuple):
    way: Size
    shot: Size
    query: int | str  # a number, or `EVERY`
    imbalance: float | None
    max_way: int
    is_all_way: bool


class SettingsRequest(NamedTuple):
    """The arguments of `compare` that shape the episodes."""

    ways: list[Any]
    shots: list[Any]
    query: int | str | None
    imbalances: list[float]
    default_way: int

    @classmethod
    def of(cls, way: Any, shot: Any, query: int | str | None, imbalance: Any, default_way: int) -> "SettingsRequest":
        if isinstance(query, str) and query != EVERY:
            if not query.isdecimal():
                raise InputError(f"query must be a number or 'all', not {query!r}.")
            query = int(query)
        return cls(_distinct_sizes(way), _distinct_sizes(shot), query, one_or_several(imbalance), default_way)

    def settings(self, setup: EvaluationSetup, test: EvaluationSetup | None, *, has_names: bool) -> list[Setting]:
        """Return the settings for one data set. `test` has its separate test images, if there are any."""
        settings = []
        for way in self.ways or [None]:
            is_all_way = way == EVERY
            query = self.query
            if query is None and (test is not None or (is_all_way and not self.imbalances)):
                query = EVERY
            for shot in self.shots or _default_shots(setup, test, query, is_all_way=is_all_way):
                sized_way = len(setup.images.counts) if is_all_way else way
                if test is not None or query == EVERY or (has_names and shot in (0, "0")):
                    found = [self._whole_test_setting(setup, sized_way, shot, query, has_names=has_names)]
                else:
                    found = self._sampled_settings(setup, sized_way, shot, query)
                settings += [setting._replace(is_all_way=is_all_way) for setting in found]
        return settings

    def _whole_test_setting(
        self, setup: EvaluationSetup, way: Any, shot: Any, query: int | str | None, *, has_names: bool
    ) -> Setting:
        if self.imbalances:
            raise InputError("--imbalance draws its own queries. Leave it out, or --test, --query all and --shot 0.")
        way = min(self.default_way, len(setup.images.counts)) if way is None else _one_number("way", way)
        shot = _one_number("shot", shot)
        if setup.images.metadata is not None and shot:
            raise InputError("A zero-shot model takes no support images. Leave --shot out.")
        if setup.images.metadata is None and not shot and not has_names:
            raise InputError("--shot 0 tests the classes' names alone. Give --classes.")
        return Setting(way, shot, DEFAULT_QUERY if query is None else query, None, way, is_all_way=False)

    def _sampled_settings(self, setup: EvaluationSetup, way: Any, shot: Any, query: Any) -> list[Setting]:
        concentrations = [None, *dict.fromkeys(self.imbalances)]
        samplers = [
            EvaluationSampler(
                setup.images,
                way=way,
                shot=shot,
                query=query,
                imbalance=alpha,
                seed=setup.seed,
                default_way=self.default_way,
            )
            for alpha in concentrations
        ]
        max_way = samplers[0].way
        # Even and uneven episodes get as many queries, or they would differ in that too.
        query = min(sampler.query for sampler in samplers)
        return [Setting(way or max_way, shot, query, alpha, max_way, is_all_way=False) for alpha in concentrations]


def _default_shots(
    setup: EvaluationSetup, test: EvaluationSetup | None, query: int | str | None, *, is_all_way: bool
) -> list[int]:
    if setup.images.metadata is not None:
        return [0]
    if not is_all_way:
        return list(USUAL_SHOTS)
    if test is not None:
        return [shot for shot in ALL_WAY_SHOTS if shot <= min(setup.images.counts)]
    kept_for_queries = query if isinstance(query, int) else 1
    return [shot for shot in ALL_WAY_SHOTS if shot + kept_for_queries <= min(usable_counts(setup.images, shot))] or [1]


def _one_number(name: str, size: Any) -> int:
    if isinstance(size, bool) or not str(size).strip().isdecimal():
        raise InputError(f"With --test or --query all, {name} must be a number, not {size!r}.")
    return int(size)


def _distinct_sizes(given: Any) -> list[Any]:
    """Return the ways or the shots as a list without repeats. A tuple is one range, as it is for `evaluate`."""
    if isinstance(given, np.ndarray | range):
        given = list(given)
    sizes = [given] if isinstance(given, tuple) else one_or_several(given)
    sizes = [int(size) if isinstance(size, str) and size.isdecimal() else size for size in sizes]
    return [size for index, size in enumerate(sizes) if size not in sizes[:index]]

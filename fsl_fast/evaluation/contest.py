"""The tests of one encoder on one data set: each method in each setting, with its options chosen first."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.deals import usable_counts
from fsl_fast.datasets.episodes import fitting_way
from fsl_fast.datasets.whole_test import support_rows
from fsl_fast.evaluation.class_vectors import class_vectors, stacked_for
from fsl_fast.evaluation.contenders import Candidate
from fsl_fast.evaluation.parts import Part, leave_out_copies, leave_out_groups, tested_part, validation_part
from fsl_fast.evaluation.report.table import Row
from fsl_fast.evaluation.report.text import counted
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.evaluation.settings import ALL_WAY_EPISODES, Setting, SettingsRequest
from fsl_fast.evaluation.setup import EVERY, EvaluationSetup
from fsl_fast.methods.base import Method

MIN_VALIDATION_EPISODES = 10  # three would often choose by chance


@dataclass
class Contest:
    """The tests of one encoder on one data set. `plan` decides them, and `rows` runs them."""

    contenders: dict[str, list[Candidate]]
    settings: list[Setting]
    tested: Part
    validation: Part | None  # if an option is to be chosen
    vectors: dict[str, Tensor] | None  # of the classes, by their labels
    episodes: int
    all_way_episodes: int
    own_features: bool

    @classmethod
    def plan(
        cls,
        setup: EvaluationSetup,
        contenders: dict[str, list[Candidate]],
        request: SettingsRequest,
        *,
        test: Any,
        test_groups: Any,
        classes: Any,
        encoding: str | None,
        episodes: int | None,
        default_episodes: int,
        own_features: bool,
    ) -> "Contest":
        """Decide what is tested on which images, and refuse what cannot be, before any image is embedded."""
        tested = tested_part(setup, test, test_groups)
        if tested.queries is not None and not request.ways:
            request = request._replace(ways=[EVERY])
        settings = request.settings(setup, tested.queries, has_names=classes is not None)
        methods = {name: candidates[0].method for name, candidates in contenders.items()}
        for (name, method), setting in product(methods.items(), settings):
            if method.max_way and method.max_way < setting.max_way:
                raise InputError(f"{name} is at most {method.max_way}-way. Lower --way, or leave it out.")
            method.check_use(with_names=classes is not None)

        has_choices = any(len(candidates) > 1 for candidates in contenders.values())
        contest = cls(
            contenders,
            settings,
            tested,
            validation_part(tested) if has_choices else None,
            None if classes is None else class_vectors(setup, classes, encoding),
            episodes or default_episodes,
            episodes or ALL_WAY_EPISODES,
            # No other method can take patches, so beside one that does, each takes what suits it.
            own_features or any(method.takes_patches for method in methods.values()),
        )
        if tested.queries is not None:
            contest._separate_from(tested.queries)
        return contest

    def rows(self, progress: Callable[[str, int, int], None] | None) -> Iterator[Row]:
        """Test each contender in each setting, and yield a row for each test."""
        tests = list(product(self.contenders.items(), self.settings))
        for done, ((name, candidates), setting) in enumerate(tests, 1):
            method, chosen = self._best(candidates, setting)
            # The features are made here, so that embedding is not timed.
            for setup in (self.tested.queries, self.tested.examples):
                if setup is not None:
                    setup.features(method)
            started = time.perf_counter()
            result = self._test(self.tested, method, setting, self._episodes_of(setting))
            yield {
                "head": name,
                "setting": _setting_name(result, setting),
                **asdict(result),
                "seconds": time.perf_counter() - started,
                "features": self._feature_name(method),
                "images": self.tested.description,
                "is_all_way": setting.is_all_way,
                "queries": self._queries_in_words(setting),
                "has_names": self.vectors is not None,
                "chosen": chosen if len(candidates) > 1 else {},
                "chosen_on": self.validation.description if self.validation and len(candidates) > 1 else None,
            }
            if progress:
                progress("Comparing", done, len(tests))

    def _separate_from(self, test: EvaluationSetup) -> None:
        """Keep only those images for examples that will be drawn, and then keep their copies out of the test."""
        setup = self.tested.examples
        seen = [setup]
        episodes = max(map(self._episodes_of, self.settings))
        if self.validation is not None and self.validation.queries is not None:
            seen.append(self.validation.queries)
            episodes = max(episodes, MIN_VALIDATION_EPISODES)
        # A benchmark's training split may have thousands of images a class, of which three episodes draw 48.
        if self.validation is None or self.validation.queries is not None:
            shot = max(setting.shot for setting in self.settings if isinstance(setting.shot, int))
            setup.keep_rows(support_rows(setup.images, max(shot, 1), episodes, setup.seed))
        leave_out_groups(test, seen)
        leave_out_copies(test, seen)

    def _best(self, candidates: list[Candidate], setting: Setting) -> Candidate:
        """Return the candidate that is most accurate on the validation part, or the first of those that tie."""
        part = self.validation
        if part is None or len(candidates) == 1:
            return candidates[0]
        counts = part.examples.images.counts
        if part.examples is not self.tested.examples:  # validation classes are often fewer than test classes
            way = fitting_way(counts, setting.max_way, 1)
            if setting.is_all_way or way < setting.max_way:
                setting = setting._replace(way=len(counts) if setting.is_all_way else way)
        if part.queries is None and self.tested.queries is not None:
            # The images that are not drawn are the queries, so each class must keep one.
            assert isinstance(setting.shot, int)
            images = part.examples.images
            if min(usable_counts(images, 1)) < 2:
                raise InputError(
                    "Choosing an option takes two images or groups of each class, or data with a val split."
                )
            shot = max(shot for shot in range(setting.shot + 1) if shot < min(usable_counts(images, shot)))
            setting = setting._replace(shot=shot, query=EVERY)
        episodes = max(self._episodes_of(setting), MIN_VALIDATION_EPISODES)
        try:
            return max(candidates, key=lambda candidate: self._test(part, candidate.method, setting, episodes).accuracy)
        except InputError as error:
            raise InputError(f"Options are chosen on {part.description}. {error}") from error

    def _test(self, part: Part, method: Method, setting: Setting, episodes: int) -> Evaluation:
        return part.examples.test(
            method,
            episodes,
            way=setting.way,
            shot=setting.shot,
            query=setting.query,
            imbalance=setting.imbalance,
            queries=part.queries,
            names=None if self.vectors is None else stacked_for(part.examples, self.vectors),
            layers=self.own_features,
        )

    def _episodes_of(self, setting: Setting) -> int:
        return self.all_way_episodes if setting.is_all_way else self.episodes

    def _queries_in_words(self, setting: Setting) -> str:
        if isinstance(setting.query, int):
            return f"{counted(setting.query, 'query', 'queries')} a class"
        return "all other images as queries" if self.tested.queries is None else "every test image as a query"

    def _feature_name(self, method: Method) -> str:
        """Return what the method gets of each image, in words."""
        features = self.tested.examples.features(method)
        if features.patches:
            return "patches"
        if self.own_features and method.takes_layers and features.layers is not None:
            return f"{features.layers.shape[1]} pooled features"
        return "embedding" if method.takes_plain_features() else "own embedding"


def _setting_name(result: Evaluation, setting: Setting) -> str:
    name = result.shape
    if setting.is_all_way:  # so that data sets share the columns of a table
        name = f"all-way {name.partition(' ')[2]}"
    if result.imbalance:
        name += f", Dirichlet({result.imbalance:g})"
    if result.is_capped:
        name += " capped"
    return name

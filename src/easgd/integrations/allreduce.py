"""A `Trainer` under `torchrun`. It shares out the data and counts its steps as under DDP."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from easgd.core.constants import Constants, compare_constants
from easgd.core.fingerprint import Fingerprint
from easgd.core.identity import identity_difference
from easgd.core.layout import Layout, named_parameters
from easgd.exchange.collective.group import RankGroup
from easgd.integrations.identity import adapter_settings
from easgd.integrations.island import TrainerIsland
from easgd.integrations.rows import data_digests
from easgd.integrations.training import Training
from easgd.util.errors import UsageError


class AllReduceTraining(Training):
    def __init__(self, trainer: Any, options: Mapping[str, Any], island: TrainerIsland) -> None:
        super().__init__(trainer, options, island)
        self._synchronized_at = -1

    def begin(self, loader: Any, max_steps: int, checkpoint: str | None) -> Any:
        with self._ranks() as ranks:
            self._require_the_same_job(ranks, max_steps)
        has_peers = self.trainer.args.world_size > 1
        digests = data_digests(training=self.trainer.train_dataset if has_peers else None)
        self.couple(digests.exact | digests.inexact)
        self.controls.join()
        return loader

    @contextmanager
    def fresh_center(self) -> Iterator[None]:
        if self._synchronized_at != (step := self.trainer.state.global_step):
            self.optimizer.synchronize()  # once, so that a checkpoint holds the center that was evaluated
            self._synchronized_at = step
        with self.optimizer.use_center():
            yield

    def after_loading_the_best(self) -> None:
        """Only the first rank's machine may have the checkpoint."""
        if self.trainer.args.load_best_model_at_end:
            self.controls.layout.refresh()
            self.controls.connector.share_weights(self.controls.layout.named)

    @contextmanager
    def _ranks(self) -> Iterator[RankGroup]:
        ranks = RankGroup(None, self.options.get("timeout", 600.0), device=self.trainer.args.device)
        yield ranks
        ranks.release()

    def _require_the_same_job(self, ranks: RankGroup, max_steps: int) -> None:
        """Ranks that count otherwise would wait for each other. A base model is compared, and not broadcast."""
        trainer, args = self.trainer, self.trainer.args
        settings: dict[str, Any] = adapter_settings(trainer.model)
        frozen = {}
        if settings and ranks.size > 1:
            layout = Layout(named_parameters(trainer.optimizer.param_groups, trainer.model), trainer.model, ())
            frozen = Constants(layout).fingerprints(layout, has_trained=False)
        counts = {key: getattr(args, key) for key in ("per_device_train_batch_size", "gradient_accumulation_steps")}
        counts |= {"the number of steps": max_steps, "the step to resume from": trainer.state.global_step}
        first, *others = ranks.gather([settings, counts, frozen], "comparing the trainers")
        for rank, theirs in enumerate(others, 1):
            sides = ranks.name(0), ranks.name(rank)
            if difference := identity_difference({"settings": first[1]}, {"settings": theirs[1]}, *sides):
                raise UsageError(f"{difference}. Ranks of torchrun go in step; unlike machines need a server")
            ours, other = ({name: Fingerprint(*f) for name, f in side[2].items()} for side in (first, theirs))
            difference = identity_difference({"settings": first[0]}, {"settings": theirs[0]}, *sides)
            if difference := difference or compare_constants(ours, other, *sides)[0]:
                raise UsageError(f"the ranks' models differ: {difference}")

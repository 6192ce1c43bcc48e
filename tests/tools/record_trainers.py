"""Records what real trainers print and write, for tests/fixtures/trainers.

    python record_trainers.py TRAINER OUT

It trains a tiny model on the CPU three times: `baseline`, `repeat` with the samples in another order, and `regressed`
with a fault. For each it writes OUT/TRAINER/NAME.log, and the event files under OUT/TRAINER/NAME/. It downloads nothing.
It needs torch and tensorboard, and one of transformers with accelerate, lightning, stable-baselines3, or keras.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# The name of each run, the seed of its order of samples, and whether it has the fault.
RUNS = [("baseline", 1, False), ("repeat", 2, False), ("regressed", 1, True)]
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "KERAS_BACKEND": "torch",
    "OMP_NUM_THREADS": "1",
    "TENSORBOARD_LOGGING_DIR": "events",
    "COLUMNS": "100",
}


def samples(count: int, seed: int, is_broken: bool = False) -> tuple[Any, Any]:
    """Two noisy classes. The fault hides the features that tell them apart, as a broken loader might."""
    import torch

    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=random)
    features = torch.randn(count, 8, generator=random) + 0.7 * (labels[:, None] - 0.5)
    if is_broken:
        features[:, 1:] = 0
    return features, labels


def transformers(seed: int, is_broken: bool) -> None:
    import torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    def rows(features: Any, labels: Any) -> list[dict[str, Any]]:
        return [{"inputs_embeds": row[None], "labels": label} for row, label in zip(features, labels)]

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    arguments = TrainingArguments(
        "model", num_train_epochs=3, per_device_train_batch_size=128, per_device_eval_batch_size=1024,
        learning_rate=0.02, logging_strategy="epoch", eval_strategy="epoch", save_strategy="no",
        report_to="tensorboard", use_cpu=True, data_seed=seed,
    )  # fmt: skip
    trainer = Trainer(
        BertForSequenceClassification(BertConfig(vocab_size=2, hidden_dropout_prob=0.0, **sizes)),
        arguments,
        train_dataset=rows(*samples(1024, 10, is_broken)),
        eval_dataset=rows(*samples(1024, 11)),
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
    )
    trainer.log_metrics("train", trainer.train().metrics)
    trainer.log_metrics("eval", trainer.evaluate())


def lightning(seed: int, is_broken: bool) -> None:
    import lightning.pytorch as pl
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)

        def measure(self, batch: Any, split: str) -> Any:
            scores = self.layer(batch[0])
            loss = torch.nn.functional.cross_entropy(scores, batch[1])
            values = {f"{split}_loss": loss, f"{split}_acc": (scores.argmax(1) == batch[1]).float().mean()}
            self.log_dict(values, prog_bar=True, on_step=False, on_epoch=True)
            return loss

        def training_step(self, batch: Any) -> Any:
            return self.measure(batch, "train")

        def validation_step(self, batch: Any) -> None:
            self.measure(batch, "val")

        def test_step(self, batch: Any) -> None:
            self.measure(batch, "test")

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.5)

    torch.manual_seed(0)
    model = Classifier()
    torch.manual_seed(seed)
    held_out = DataLoader(TensorDataset(*samples(1024, 11)), 1024)
    trainer = pl.Trainer(
        max_epochs=3, accelerator="cpu", logger=pl.loggers.TensorBoardLogger("events"), enable_checkpointing=False,
        callbacks=[pl.callbacks.TQDMProgressBar()],
    )  # fmt: skip
    trainer.fit(model, DataLoader(TensorDataset(*samples(1024, 10, is_broken)), 256, shuffle=True), held_out)
    trainer.test(model, held_out)


def stable_baselines3(seed: int, is_broken: bool) -> None:
    import gymnasium
    import numpy as np
    from stable_baselines3 import PPO

    class Guess(gymnasium.Env):
        """Ten turns, with a reward for each action that equals what was shown. The fault shows nothing."""

        observation_space = gymnasium.spaces.Discrete(2)
        action_space = gymnasium.spaces.Discrete(2)

        def show(self) -> int:
            self.secret = int(random.integers(2))
            return 0 if is_broken else self.secret

        def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
            self.turn = 0
            return self.show(), {}

        def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
            self.turn += 1
            reward = float(action == self.secret)
            return self.show(), reward, self.turn == 10, False, {}

    random = np.random.default_rng(seed)
    PPO(
        "MlpPolicy", Guess(), n_steps=160, batch_size=160, gamma=0.0, learning_rate=0.02, stats_window_size=30,
        policy_kwargs={"net_arch": [8]}, verbose=1, tensorboard_log="events", seed=0,
    ).learn(1600, log_interval=2)  # fmt: skip


def keras(seed: int, is_broken: bool) -> None:
    import keras as k

    k.utils.set_random_seed(0)
    model = k.Sequential([k.Input((8,)), k.layers.Dense(2, activation="softmax")])
    model.compile(k.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    k.utils.set_random_seed(seed)
    # Keras' TensorBoard callback needs TensorFlow, so this records its CSV file.
    Path("events").mkdir()
    model.fit(
        *(part.numpy() for part in samples(1024, 10, is_broken)), batch_size=256, epochs=4,
        validation_data=tuple(part.numpy() for part in samples(1024, 11)),
        callbacks=[k.callbacks.CSVLogger("events/history.csv")],
    )  # fmt: skip


TRAINERS = {train.__name__: train for train in [transformers, lightning, stable_baselines3, keras]}


def keep(folder: Path, into: Path) -> None:
    """Copies a run's log and event files, without this machine's paths and name."""
    log = (folder / "log").read_bytes()
    log = re.sub(rb"/[^\s'\"]*/site-packages/", b"site-packages/", log).replace(bytes(folder), b".")
    shutil.rmtree(into, ignore_errors=True)
    into.mkdir(parents=True)
    into.with_suffix(".log").write_bytes(log.replace(bytes(Path(__file__).resolve()), b"train.py"))
    for file in [*folder.glob("**/*tfevents*"), *folder.glob("events/*.csv")]:
        shutil.copy(file, into / file.name.replace(socket.gethostname(), "host"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    out = arguments.out.resolve() / arguments.trainer
    os.environ.update(SETTINGS)
    for name, seed, is_broken in RUNS:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
            code = f"import record_trainers; record_trainers.{arguments.trainer}({seed}, {is_broken})"
            environment = {**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent)}
            ran = subprocess.run(
                [sys.executable, "-u", "-c", code], cwd=folder, env=environment, stdout=log, stderr=log, check=False
            )
            keep(Path(folder), out / name)
            ran.check_returncode()


if __name__ == "__main__":
    main()

"""Puts together the LightningModule and DataModule for a job."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dr_lab.analysis.metrics import Metrics
from dr_lab.data.augmentation import AugmentedImages, Augmenter
from dr_lab.data.cache import Images
from dr_lab.data.datamodule import DataModule, TrainingBatches, ValidationBatches
from dr_lab.data.sampler import Sampler
from dr_lab.models.encoder import Encoder
from dr_lab.models.features import Augmented, FeatureBank
from dr_lab.models.hardware import Hardware
from dr_lab.models.heads import Head
from dr_lab.models.module import Classifier
from dr_lab.planning.jobs import Job
from dr_lab.planning.setting import Setting
from dr_lab.strategies import Context, Resampling, Rows, Start

ROWS_TO_STANDARDISE = 128


@dataclass(frozen=True)
class Assembly:
    module: Classifier
    data: DataModule
    copies: int


def augmented_images(setting: Setting, job: Job) -> AugmentedImages:
    pipelines = setting.experiment.augmentation or [], job.strategy.copy_augmentation
    return AugmentedImages(setting.images, *(Augmenter(entries, setting.spec.size) for entries in pipelines))


def whole_network(setting: Setting, job: Job, start: Path | None, hardware: Hardware) -> Assembly:
    torch.default_generator.manual_seed(job.seed)
    encoder = Encoder(setting.spec, start)
    module, sampler = _module(setting, job, job.rows, encoder, len(job.first_draw.rows))
    if module.schedule.blocks:
        encoder.train_only_last(module.schedule.blocks)
    source = augmented_images(setting, job)
    # A transformer's inner stages differ in scale by orders of magnitude.
    if setting.spec.is_pretrained_transformer and setting.spec.features == "stages":
        module.head.standardise_for(_sample_of_features(encoder, source, job, hardware))
    if setting.experiment.training.compile:
        encoder.compile()
    data = DataModule(
        TrainingBatches(partial(_training_images, source, job.train), job.rows.labels),
        ValidationBatches(partial(_validation_images, setting.images, job.validation), job.validation_labels),
        sampler,
        sampler.batch_size // module.schedule.accumulate,
        hardware.workers,
    )
    return Assembly(module, data, job.copies)


@torch.no_grad()
def _sample_of_features(encoder: Encoder, source: AugmentedImages, job: Job, hardware: Hardware) -> np.ndarray:
    rows = np.random.default_rng(job.seed).permutation(job.train)[:ROWS_TO_STANDARDISE]
    images = torch.from_numpy(source(rows, np.zeros_like(rows), job.seed + np.arange(len(rows))))
    encoder.eval().to(hardware.device)
    with hardware.autocast():
        features = torch.cat([encoder(batch.to(hardware.device)) for batch in images.split(8)])
    encoder.train().cpu()
    return features.float().cpu().numpy()


def _training_images(
    source: AugmentedImages, rows: np.ndarray, places: np.ndarray, copies: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    return source(rows[places], copies, seeds)


def _validation_images(images: Images, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return images.batch(rows[places])


def drawable_views(setting: Setting, job: Job) -> list[tuple[Augmented, np.ndarray]]:
    """The augmented views of the training rows, and then their copies, each with its rows and numbers.

    It lists every copy that a draw of this size could hold, so that no batch waits for one.
    """
    source, draw, labels = augmented_images(setting, job), job.first_draw, job.rows.labels
    views = setting.schedule(job, whole_network=False).views
    most = np.zeros(len(job.classes), int)
    np.maximum.at(most, labels[draw.rows], draw.copies)
    places, numbers = np.nonzero(np.arange(most.max()) < most[labels, None])
    return [
        (Augmented(source, False), np.stack([np.repeat(job.train, views), np.tile(np.arange(views), len(job.train))])),
        (Augmented(source, True), np.stack([job.train[places], numbers + 1])),
    ]


def head_alone(setting: Setting, job: Job, bank: FeatureBank) -> Assembly:
    (base_view, base_pairs), (copy_view, copy_pairs) = drawable_views(setting, job)
    # By training row, its plain view and its augmented ones. A draw picks one of them at random.
    slots = np.column_stack([bank.ensure(job.train), bank.slots(base_view, *base_pairs).reshape(len(job.train), -1)])
    bank.slots(copy_view, *copy_pairs)
    torch.default_generator.manual_seed(job.seed)
    standard = bank[slots[:, 0]]
    if resampling := job.strategy.one(Resampling):
        # Each view is resampled apart, or a row's nearest neighbours would be its own other views.
        views = [resampling.resample(bank[view], job.rows.labels, job.seed) for view in slots.T]
        features, labels = (np.concatenate(column) for column in zip(*views, strict=True))
        rows = Rows(labels, np.arange(len(labels)), job.classes)
        module, sampler = _module(setting, job, rows, None, len(views[0][1]), len(views))
        training = TrainingBatches(lambda places, copies, seeds: features[places], labels)
        copies = int((job.classes.count(views[0][1]) - job.rows.counts).clip(0).sum())
    else:
        module, sampler = _module(setting, job, job.rows, None, len(job.first_draw.rows))
        training = TrainingBatches(partial(_training_features, bank, slots, copy_view, job.train), job.rows.labels)
        copies = job.copies
    module.head.standardise_for(standard)
    validation = ValidationBatches(bank.of(job.validation).__getitem__, job.validation_labels)
    return Assembly(module, DataModule(training, validation, sampler, 4096), copies)


def _training_features(
    bank: FeatureBank,
    slots: np.ndarray,
    copy_view: Augmented,
    rows: np.ndarray,
    places: np.ndarray,
    copies: np.ndarray,
    seeds: np.ndarray,
) -> np.ndarray:
    chosen = slots[places, seeds % slots.shape[1]]
    if (is_copy := copies > 0).any():
        chosen[is_copy] = bank.slots(copy_view, rows[places[is_copy]], copies[is_copy])
    return bank[chosen]


def _module(
    setting: Setting, job: Job, rows: Rows, encoder: Encoder | None, drawn: int, views: int = 1
) -> tuple[Classifier, Sampler]:
    experiment, schedule = setting.experiment, setting.schedule(job, encoder is not None, drawn)
    sampler = job.sampler(rows, schedule)
    counts = np.maximum(job.classes.count(rows.labels[sampler.one_pass().rows]) // views, 1)
    context = Context(counts, job.classes)
    head = Head(setting.spec.width, len(job.classes), schedule.hidden, schedule.dropout, job.strategy.output)
    if start := job.strategy.one(Start):
        head.output.bias.data = torch.tensor(start.bias(context), dtype=torch.float32)
    metrics = Metrics(job.classes, experiment.evaluation)
    return Classifier(encoder, head, job.strategy, context, schedule, metrics, job.seed), sampler

"""A name has one meaning."""

import ast
from collections import Counter
from pathlib import Path

import pytorch_lightning.strategies
import torch

import dr_lab

CLASSES = Counter(
    node.name
    for path in Path(dr_lab.__file__).parent.rglob("*.py")
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef)
)


def test_no_two_classes_share_a_name():
    assert len(CLASSES) > 100 and max(CLASSES.values()) == 1, CLASSES.most_common(3)


def test_no_class_shadows_one_of_torch_or_lightning():
    libraries = torch.nn, torch.utils.data, pytorch_lightning, pytorch_lightning.strategies
    assert sorted(CLASSES.keys() & {name for library in libraries for name in vars(library)}) == []

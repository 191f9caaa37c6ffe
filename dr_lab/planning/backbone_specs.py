"""From an entry of `backbones` to the description of its network."""

from pathlib import Path

from dr_lab.base.cache import cached
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import file_digest, key_of
from dr_lab.base.versions import installed, versions_of
from dr_lab.config.training import Backbone
from dr_lab.models.spec import SHORT_NAMES, BackboneSpec


def backbone_spec(backbone: Backbone, size: tuple[int, int] | None, stages: bool = False) -> BackboneSpec:
    """Remembered in the cache, so that planning or rerunning an experiment need not import timm.

    `stages` asks for stage features where the entry names none.
    """
    weights = backbone.weights
    if weights not in ("pretrained", "random"):
        if not Path(weights).is_file():
            raise DrLabError(
                f"backbones: {backbone.name}: {weights} does not exist. Give a file, pretrained or random."
            )
        weights = file_digest(Path(weights))
    features = backbone.features or ("stages" if stages else None)
    name = backbone.model or backbone.name
    model, usual_size = SHORT_NAMES.get(name, (name, None))
    asked = model, weights, backbone.size or size or usual_size, features

    def write(path: Path) -> None:
        from dr_lab.models.backbones import measure

        path.write_text(measure(*asked).model_dump_json())

    key = key_of(asked, installed("timm"), versions_of("backbones", "features"))
    return BackboneSpec.model_validate_json(cached("backbones", f"{key}.json", write).read_bytes())

"""Bringing what an earlier release stored, a saved run's manifest or a recipe, to the present format."""

from __future__ import annotations

from typing import Any

from qcore.pipeline.records import name_stamp
from qcore.plugin.entries import PassEntry
from qcore.plugin.registry import Registry

#: Each of these rewrote the float model and kept its function, so a recipe is complete without them.
_RETIRED_PASSES = ("absorb-bias", "awq", "rotate")
#: For keys of the metadata in format 2, their field of `Annotations`.
_ANNOTATIONS = {
    "origins": "origins",
    "approximated": "approximated",
    "fixed_shapes": "fixed_shapes",
    "tail": "tail",
    "widened-float16": "float32_operations",
    "always-zero": "always_zero",
    "borders": "borders",
}


def is_retired(name: str, registry: Registry) -> bool:
    """Whether only an earlier release has this pass. A plugin may bring one of the same name."""
    return name in _RETIRED_PASSES and not registry.find(PassEntry, name)


def migrate(manifest: dict[str, Any]) -> None:
    for step in (_from_1, _from_2)[manifest["format"] - 1 :]:
        step(manifest)


def _from_1(manifest: dict[str, Any]) -> None:
    """Its rules do not say which of them are `automatic`."""
    if "step-back" in manifest["report"].get("details", {}):
        for rule in manifest["recipe"]["rules"]:
            if rule.get("optional") and rule.get("reason", "").startswith("stepped back to "):
                rule["automatic"] = True


def _from_2(manifest: dict[str, Any]) -> None:
    """It has the annotations, and the name and size of each of the model's files, among the metadata."""
    metadata = manifest["metadata"]
    manifest["annotations"] = {"was_cut": "tail" in metadata}
    manifest["annotations"] |= {field: metadata.pop(key) for key, field in _ANNOTATIONS.items() if key in metadata}
    files = metadata.get("model_files", [])  # the frontend may check its folder by them
    if any(name == "config.json" for name, _ in files):  # a model folder, all of which but its weights is copied
        files = [(name, size) for name, size in files if name.endswith((".safetensors", ".bin"))]
    manifest["source_bytes"] = sum(size for _, size in files)
    manifest["source_stamps"] = [name_stamp(name, size) for name, size in files]
    manifest["attachments"], manifest["left_out"] = [], []

"""Telling whether two workers, or a run and its saved state, are training the same thing."""

from collections.abc import Mapping
from typing import Any

from easgd.core.manifest import describe_difference


def identity_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str) -> str | None:
    """The first difference in words. An identity may have `settings`, a `data` digest and a `weights` manifest."""
    our_settings = ours.get("settings", {})
    their_settings = theirs.get("settings", {})
    # A key that one side lacks came with a later release, whose default keeps the earlier behaviour.
    same_data = ours.get("data") == theirs.get("data")
    for key in sorted(our_settings.keys() & their_settings.keys()):
        if our_settings[key] != their_settings[key]:
            also = "" if same_data else ", and the data differs too"
            return f"{key} is {our_settings[key]} in {here} but {their_settings[key]} in {there}{also}"
    if not same_data:
        return f"the data differs: its fingerprint is {ours.get('data')} in {here} but {theirs.get('data')} in {there}"
    difference = describe_difference(ours.get("weights", []), theirs.get("weights", []), here, there)
    return difference and f"the model differs: {difference}"


def local_difference(ours: Mapping[str, str], theirs: Mapping[str, str], here: str, there: str) -> str | None:
    """A warning that names every setting of the local step in which two workers differ."""
    differing = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    named = "; ".join(f"{key} is {ours[key]} in {here} but {theirs[key]} in {there}" for key in differing)
    return f"{named}. Each worker trains with its own, and the center averages the results" if named else None

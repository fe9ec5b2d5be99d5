"""Resolves the config that a command runs with: its overrides on top of a profile's values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from luce.bench.host import Host, device_for, host_for
from luce.conf.compose import load_config, parse_overrides
from luce.conf.documents import Document
from luce.conf.schema import Config
from luce.errors import LuceError, unknown
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.sources.facts import facts_of
from luce.models.sources.resolve import header_for, known_header
from luce.progress import notice
from luce.tune.profiles.offload_sizes import SIZES, fit_sizes
from luce.tune.profiles.record import (
    NO_PROFILE,
    Digests,
    Profile,
    digests_for,
    profile_path,
    read_profile,
    stored_profiles,
)
from luce.tune.profiles.values import DRAFTING, Values, as_layer
from luce.tune.search.space import Declarations


@dataclass(frozen=True)
class Composer:
    """Composes configs with the help of the model's header. Unless it is `online`, it never uses the network."""

    online: bool = True
    speculate: bool = False

    def load(self, overrides: Sequence[str], layer: Values | None = None) -> Config:
        inspect = partial(facts_of, online=self.online)
        return load_config(overrides, layer=as_layer(layer or {}), inspect=inspect, speculate=self.speculate)

    def header(self, config: Config) -> Header | None:
        return header_for(config.model) if self.online else known_header(config.model)


def resolve_config(overrides: Sequence[str] = (), *, online: bool = True, speculate: bool = False) -> Config:
    """Uses the named profile, else the best one for this machine and model, else the defaults. It tells the user which.

    The result's `profile` is the name of the profile that was applied.
    `online` allows reading the model's header from the hub. `speculate` is `load_config`'s.
    """
    composer = Composer(online, speculate)
    given = parse_overrides(overrides)
    name = given.get("profile")
    overrides = without_profile(overrides)
    if name == NO_PROFILE:
        notice("Using the default settings.")
        return composer.load(overrides)
    if name in (None, "", "null"):
        return _with_best(overrides, composer)
    path = profile_path(name)
    if not path.exists():
        names = [stored.stem for stored in stored_profiles()]
        if names:
            raise unknown("profile", name, names)
        raise LuceError(f"there is no profile {name!r}; make it with `luce tune model=NAME profile={name}`")
    return _with_named(_Stored.read(path), overrides, composer)


def without_profile(overrides: Sequence[str]) -> list[str]:
    return [f"{key}={text}" for key, text in parse_overrides(overrides).items() if key != "profile"]


def model_layer(profile: Profile, overrides: Sequence[str]) -> Values:
    """Returns the profile's model and drafter, unless the overrides choose others. A new model has its own drafter."""
    given, chosen = parse_overrides(overrides).keys(), profile.model
    if {"model", "model.source"} & given:
        return {}
    layer: Values = {"model": chosen.choice, **({"draft": chosen.draft} if chosen.draft else {}), **chosen.settings}
    if {"draft", "draft.source"} & given:
        return {key: value for key, value in layer.items() if not key.startswith("draft")}
    return layer


@dataclass(frozen=True)
class _Stored:
    name: str
    profile: Profile
    document: Document

    @classmethod
    def read(cls, path: Path) -> "_Stored":
        return cls(path.stem, *read_profile(path))

    def suits(self, here: Host) -> bool:
        """If the device is absent, as in a build for another machine, the hardware configs' names are compared."""
        there = self.profile.host
        same_device = there.device == here.device if here.device else there.hardware == here.hardware
        return same_device and there.arch == here.arch

    def rank(self, now: Digests, config: Config) -> tuple[bool, bool, bool, float]:
        """Returns a sort key, best first. Scores with and without a drafter are not comparable, so that comes first.

        A profile that was also timed at a long context has been checked at both, and is preferred.
        Those contexts differ between profiles, so only the times at the short one are compared.
        """
        speed, drafts = self.profile.measurements.tuned, config.draft.kind.has_weights and not config.draft.device
        is_stale, other_drafting = self.profile.digests != now, bool(speed.speculation_ms) != drafts
        return is_stale, other_drafting, not speed.at_workload_context, speed.mean_ms(config.tune.weights)

    def apply(self, overrides: Sequence[str], model: Values, draft: str, composer: Composer) -> Config:
        given, serving = parse_overrides(overrides), self.profile.measurements.serving
        values = {key: value for key, value in self.profile.chosen_values.items() if key not in given}
        if serving and serving.draft != draft:
            values = {key: value for key, value in values.items() if not key.startswith(DRAFTING)}
        if given.keys() & {"split.devices", "split.layers"}:  # the profile's cut is for its own devices and plan
            values = {key: value for key, value in values.items() if key not in ("split.layers", "split.shift")}
        try:
            config = composer.load(overrides, model | values)
        except LuceError as error:
            key = next((key for key in values if str(error).startswith(f"{key} ")), "")
            raise LuceError(f"{self.document.place('values', key)}: {error}") from error
        config.profile = self.name
        if any(map(values.get, SIZES)) and device_for(config.hardware) and (header := composer.header(config)):
            fit_sizes(network_of(header), config, set(values))
        return config

    def is_lossy(self, applied: Config, defaults: Config) -> bool:
        """This also catches values that were edited, or tuned with no serving stage, whose loss was never measured."""
        serving, declared = self.profile.measurements.serving, Declarations(defaults)
        return bool(serving and serving.losses) or declared.losses(applied) != declared.losses(defaults)

    def report_staleness(self, now: Digests) -> None:
        for part, what in (
            ("tensors", "another model or quant"),
            ("templates", "other kernel templates"),
        ):
            if getattr(self.profile.digests, part) != getattr(now, part):
                stale = f"profile {self.name!r} was tuned for {what}, so it may not be the fastest"
                notice(f"{self.document.place('digests', part)}: {stale}; run `luce tune` again.")


def _with_named(stored: _Stored, overrides: Sequence[str], composer: Composer) -> Config:
    model = model_layer(stored.profile, overrides)
    if model:
        # The profile's model is loaded alone first, so that an error on the command line is not blamed on the file.
        with stored.document.blaming("model"):
            load_config(["hardware=cpu"], layer=model)
    config = composer.load(overrides, model)
    here = host_for(config.hardware)
    if not stored.suits(here):
        foreign = f"profile {stored.name!r} was tuned on {stored.profile.host}, not on {here}"
        notice(f"{stored.document.place('host')}: {foreign}; using {config.model.name} with the default settings.")
        return config
    config = stored.apply(overrides, model, config.draft.name, composer)
    notice(f"Using profile {stored.name!r} with {config.model.name}.")
    if header := composer.header(config):
        stored.report_staleness(digests_for(header, config.hardware))
    return config


def _with_best(overrides: Sequence[str], composer: Composer) -> Config:
    defaults = composer.load(overrides)
    if (local := _local_profiles(defaults)) and (header := composer.header(defaults)):
        now = digests_for(header, defaults.hardware)
        usable = [stored for stored in local if stored.profile.digests.tensors == now.tensors]
        usable.sort(key=lambda stored: stored.rank(now, defaults))
        for stored in usable:
            try:
                config = stored.apply(overrides, {}, defaults.draft.name, composer)
            except LuceError as error:
                notice(f"Skipping {error}")
                continue
            if stored.is_lossy(config, defaults):
                notice(f"Skipping profile {stored.name!r}, which is lossy; profile={stored.name} asks for it.")
                continue
            notice(f"Using profile {stored.name!r}, the best for this machine and model; profile=none turns it off.")
            stored.report_staleness(now)
            return config
    notice("Using the default settings; `luce tune` searches for faster ones.")
    return defaults


def _local_profiles(config: Config) -> list[_Stored]:
    readable = []
    for path in stored_profiles():
        try:
            readable.append(_Stored.read(path))
        except LuceError as error:
            notice(f"Skipping {error}")
    here = host_for(config.hardware) if readable else None
    return [stored for stored in readable if here and stored.suits(here)]

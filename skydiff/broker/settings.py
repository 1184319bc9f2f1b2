"""The [broker] settings."""

import math
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from skydiff.alerts.settings import KafkaSettings, Topic
from skydiff.errors import InputError
from skydiff.site import Site

MAX_BATCH = 1000
MAX_NIGHTS = 366
REAL_BOGUS = "real_bogus"

Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,99}\Z")]
Workers = Annotated[int, Meta(ge=0, le=128)]
Survey = Literal["ztf", "lsst", "skydiff"]


class StreamSettings(KafkaSettings, forbid_unknown_fields=True, kw_only=True):
    group: str
    topics: Annotated[tuple[Topic, ...], Meta(min_length=1)] = ("ztf_{date}_programid{programid}",)
    programids: Annotated[tuple[int, ...], Meta(min_length=1)] = (1,)
    max_nights: Annotated[int, Meta(ge=1, le=MAX_NIGHTS)] = 14  # how far back missed nights are caught up


class ClassifierSettings(Struct, forbid_unknown_fields=True):
    model: str
    fields: list[str] = []
    missing: float = math.nan  # what the model gets for a field that has no value
    normalise: Literal["l2", "none"] = "l2"
    output: str | None = None
    column: int = -1
    surveys: tuple[Survey, ...] = ("ztf", "lsst", "skydiff")


class BrokerSettings(Struct, forbid_unknown_fields=True):
    ingest_workers: Workers = 1
    enrich_workers: Workers = 1
    filter_workers: Workers = 1
    publish_workers: Workers = 1
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = MAX_BATCH
    max_queued: Annotated[int, Meta(ge=1)] = 15_000
    metrics_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    metrics_host: str = "127.0.0.1"
    schemas: list[str] = []
    schema_registry: Annotated[str, Meta(pattern=r"\Ahttps?://")] | None = None
    streams: dict[Name, StreamSettings] = {}
    real_bogus: bool = True
    classifiers: dict[Name, ClassifierSettings] = {}
    folder: str = "filtered/{filter}/{date}"
    kafka: KafkaSettings | None = None
    topic: Topic = "skydiff-filter-{filter}"


def check_name(name: str, what: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise InputError(
            f"{name[:120]!r} cannot name {what}: use up to 100 letters, digits, '_', '.' and '-', "
            "starting with a letter or digit"
        )


def broker_settings(site: Site) -> BrokerSettings:
    return site.settings("broker", BrokerSettings)


def classifier_names(site: Site) -> list[str]:
    settings = broker_settings(site)
    return list(dict.fromkeys([REAL_BOGUS] * settings.real_bogus + list(settings.classifiers)))


def catalog_kinds(site: Site) -> dict[str, str]:
    """Each catalogue's kind, by the name under which its matches appear."""
    from skydiff.catalogs.settings import ContextSettings
    from skydiff.catalogs.store import Store

    rules = Store(site).rules_in_use(site.settings("context", ContextSettings).catalogs)
    return {name: str(rule.kind) for name, rule in rules.items()}

"""The alert broker: ingest, enrich, filter and publish."""

ROLES = ("ingest", "enrich", "filter", "publish")
SURVEYS = ("ztf", "lsst", "skydiff")

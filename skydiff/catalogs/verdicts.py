"""What the catalogues can say that a candidate is."""

from typing import Literal

type Verdict = Literal["asteroid", "variable", "agn", "star", "nuclear", "hosted", "unknown"]

KNOWN = ["asteroid", "variable", "star", "agn"]  # the verdicts that rule out a new transient

"""One suite that holds every device and instruction set to the reference.

The tests and `tritwise check` both run it. A new back end inherits every case.
"""

from tritwise.conformance import dense, packed, plans
from tritwise.conformance.case import Case, Mismatch

__all__ = ["CASES", "Case", "Mismatch"]

CASES = [*packed.cases(), *dense.cases(), *plans.cases()]

"""Runs every so many of the audit's cases in each process of a job: audit_part.py PART PARTS."""

import os
import sys

from audit import engine
from audit.test_audit import ALL

part, parts = map(int, sys.argv[1:])
for case in ALL[part::parts]:
    engine.audit(case)
os.write(1, b"sound\n")

"""One file of cases for each feature. The audit imports them all."""

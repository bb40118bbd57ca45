"""Actions. Each produces candidate models; none validates or commits them."""

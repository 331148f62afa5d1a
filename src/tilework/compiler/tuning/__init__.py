"""Measures a layer's candidates on the values that it gets in a run. A compile imports this only when it must tune."""

"""MHAttnSurv with 8 heads and 16 features, in plain NumPy."""

import numpy as np


def by_equation_6(model, bag):
    """Each member's logits and calibrated patch risks, [members, heads, patches]."""
    logits, risks = [], []
    for weights, gain in zip(model.weights, model.card.member_weights, strict=True):
        w = {name.split(".")[-1]: value.double().numpy() for name, value in weights.items()}
        x = (bag - w["mean"]) * w["scale"]
        logits.append((np.maximum(x @ w["key_weight"], 0) * w["query"]).reshape(-1, 8, 2).sum(2).T)
        gain *= model.card.calibration.slope
        risks.append(gain * (x * w["risk_weight"]).reshape(-1, 8, 2).sum(2).T)
    return np.array(logits), np.array(risks)

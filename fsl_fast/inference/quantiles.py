"""How many standard errors a 95% interval reaches to each side."""

NORMAL_QUANTILE = 1.96


def student_quantile(count: int) -> float:
    """Return the quantile for the mean of `count` measurements. It is larger than the normal one where they are few."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(count - 1, 0.975))

"""What the page's workers run."""

from collections import Counter


def count_words(text):
    return dict(Counter(text.lower().split()).most_common(5))

"""Hypothesis strategies that several tests share."""

from hypothesis import strategies as st

any_text = st.text(st.characters(exclude_categories=()), max_size=12)
"""Lone surrogates included."""

json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4)
    ),
    max_leaves=12,
)

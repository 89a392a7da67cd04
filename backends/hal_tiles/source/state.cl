// What a reduction keeps for one column. `merge` may be applied in any order and grouping.

#define ADD 0
#define GREATEST 1
#define LEAST 2
#define EXPONENTIALS 3

#if REDUCE == EXPONENTIALS
// `sum` is that of exp(x - value). `value` is the maximum, kept finite: then a column of -inf
// has the sum 0, and one with +inf the sum +inf, with no branch.
typedef struct {
    ACC value, sum;
} State;

INLINE State nothing(void) {
    State state = {-LARGEST, 0};
    return state;
}

INLINE State merge(State a, State b) {
    bool swap = b.value > a.value;
    State high = swap ? b : a, low = swap ? a : b;
    high.sum += low.sum * EXP(low.value - high.value);
    return high;
}

#else
typedef struct {
    ACC value;
#if INDEXED
    i64 row;
#endif
} State;

INLINE State lift(ACC value, i64 row) {
    State state;
    state.value = value;
#if INDEXED
    state.row = row;
#endif
    return state;
}

INLINE State nothing(void) { return lift(NEUTRAL, 0x7fffffffffffffffL); }

INLINE bool beats(ACC b, ACC a) { return (REDUCE == GREATEST ? b > a : b < a) || b != b; }

INLINE State merge(State a, State b) {
#if REDUCE == ADD
    a.value += b.value;
    return a;
#elif INDEXED
    bool tie = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (tie ? b.row < a.row : beats(b.value, a.value)) ? b : a;
#else
    return beats(b.value, a.value) ? b : a;
#endif
}
#endif

typedef struct ALIGNED(STATES_ALIGNMENT) {
    State e[V];
} States;

INLINE States no_states(void) {
    States states;
    EACH(v) states.e[v] = nothing();
    return states;
}

INLINE States merge_states(States a, States b) {
    EACH(v) a.e[v] = merge(a.e[v], b.e[v]);
    return a;
}

// A tile leaves the states of its two cut sequences in `partial`: HEAD for the one that began
// before it, TAIL for one that begins in it and goes on.
#define HEAD 0
#define TAIL 1
#define PARTIAL(tile, side, column) partial[(2 * (tile) + (side)) * width + (column)]

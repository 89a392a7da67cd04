// From a sequence's states to its row of a pooled result.

#define KEEP 0
#define MEAN 1
#define ROOT 2

typedef union {
#if RESULT_BYTES <= 16
    WORD(RESULT_BYTES) word;
#endif
    RESULT e[V];
} Results;

INLINE void emit(GLOBAL RESULT* out, GLOBAL i64* index, i64 at, States states, i64 length,
                 RESULT pad) {
    Results results;
    EACH(v) {
        ACC value = states.e[v].value;
#if REDUCE == EXPONENTIALS
        value += LOG(states.e[v].sum);
#elif FINISH == MEAN
        value /= (ACC)length;
#elif FINISH == ROOT
        value /= SQRT((ACC)length);
#endif
#if WIDE_RESULT
        results.e[v] = length ? (RESULT)value : pad;
#else
        results.e[v] = length ? narrow(value) : pad;
#endif
#if INDEXED
        index[at * V + v] = length ? states.e[v].row : -1;
#endif
    }
#if RESULT_BYTES <= 16
    ((GLOBAL WORD(RESULT_BYTES)*)out)[at] = results.word;
#else
    EACH(v) out[at * V + v] = results.e[v];
#endif
}

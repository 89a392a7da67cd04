// Joins each run of LENGTH values of a formula into one number. A row has RUNS of them.
//
// TEAM work-items share a run, and each team takes BATCH runs at once, to keep loads in flight.
// It does so TURNS times.

#define SUM_OF(a, b) ((a) + (b))
#define TEAMS (WG / TEAM)
#define TAKEN (TEAMS * BATCH * TURNS)

KERNEL fold_formula(OUT(out), OUT(status), MORE_TENSORS i64 size MORE_SCALARS) {
    WRITES(Value, out);
    WRITES(i64, status);
    SHARED Value shares[TAKEN][TEAM + 1];  // the odd length spreads them over the banks
    Inputs in = INPUTS;
    BadId bad = {0, 0};
    FROM_BITS(Value, start, (i64)GLUE(START, UL))
    i64 top = GROUP * TAKEN;
#if LOOKUPS
    SHARED i64 looked_up[TAKEN * LOOKUPS];
    in.found = looked_up;
    for (u32 i = ITEM; i < TAKEN; i += WG) {
        u64 run = MIN(top + i, size - 1);
        look_up(looking_at(in, i), &bad, run / RUNS, run % RUNS * LENGTH);
    }
    BARRIER;
#endif
    u32 member = (u32)ITEM % TEAM;
    for (u32 own = (u32)ITEM / TEAM; own < TAKEN; own += TEAMS * BATCH) {
        Value totals[BATCH];
        UNROLL for (int k = 0; k < BATCH; k++) totals[k] = start;
        for (i64 column = member * VALUES; column < LENGTH; column += TEAM * VALUES) {
            UNROLL for (int k = 0; k < BATCH; k++) {
                u32 i = own + k * TEAMS;
                u64 run = MIN(top + i, size - 1);
                // Where all runs of a work-item have the same columns, say so to the compiler.
                u64 part = TEAMS % RUNS == 0 ? own % RUNS : run % RUNS;
                Value values[VALUES];
                compute(looking_at(in, i), &bad, run / RUNS, part * LENGTH + column, values);
                EACH_OF(v, VALUES) totals[k] = JOIN(totals[k], values[v]);
            }
        }
        UNROLL for (int k = 0; k < BATCH; k++) shares[own + k * TEAMS][member] = totals[k];
    }
    report_bad(status, bad);
    BARRIER;
    for (int i = ITEM; i < TAKEN && top + i < size; i += WG) {
        Value total = start;
        for (int j = 0; j < TEAM; j++) total = JOIN(total, shares[i][j]);
        out[top + i] = total;
    }
}

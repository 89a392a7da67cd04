// A sequence that leaves its tile may be reduced by that tile's group alone, a tile's worth of rows
// at a time.

#define SHARES (ROOMY ? MAX(TREE, WG) : TREE)  // the states that this needs, where the totals were

// The states of the first `teams`, merged, for the work-item's column.
INLINE States merge_shares(LOCAL States* shares, States own, int teams) {
    if (teams) shares[ITEM] = own;
    BARRIER;
    // Each work-item takes one element, as few are busy.
    LOCAL State* share = (LOCAL State*)shares;
    for (int left = teams; left > 1; left = (left + 3) / 4) {
        int apart = (left + 3) / 4 * SCALARS;
        for (int i = ITEM; i < apart; i += WG) {
            State state = share[i];
            UNROLL for (int k = 1; k < 4; k++) {
                if (i + k * apart < left * SCALARS) state = merge(state, share[i + k * apart]);
            }
            share[i] = state;
        }
        BARRIER;
    }
    return teams ? shares[ITEM % COLUMNS] : own;
}

// The states of the work-item's column over rows [begin, end), of which the tile keeps the last.
INLINE States reduce_across(LOCAL CellWord* cells, LOCAL States* shares, Source from, Window w,
                            i64 begin, i64 end) {
    int column = ITEM % COLUMNS, team = ITEM / COLUMNS;
    States total = no_states();
    for (w.row = begin; w.row < end; w.row += w.rows) {
        w.rows = (int)((end - w.row - 1) & (ROWS - 1)) + 1;
        BARRIER;
        stage_cells(cells, from, w);
        STAGED;
        if (team < MIN(TEAMS, w.rows)) {
            int count = (w.rows - team + TEAMS - 1) / TEAMS;
            total = merge_states(total, fold(cells, w, column, team, count, TEAMS, 0, -1));
        }
    }
    return merge_shares(shares, total, begin < end ? TEAMS : 0);
}

// From a sequence's maximum and sum of exponentials to its softmax.

// Replaces each sum by what `normalise` needs: its logarithm, or its inverse.
INLINE States prepare(States states) {
    EACH(v) {
        ACC sum = states.e[v].sum;
        ACC ready = LOGARITHM ? LOG(sum) : 1 / sum;
        states.e[v].sum = sum == 0 ? 0 : sum == INFINITE ? NOT_A_NUMBER : ready;
    }
    return states;
}

INLINE CellWord normalise(CellWord word, States prepared) {
    Cell cell;
    cell.word = word;
    EACH(v) {
        ACC shifted = widen(cell.e[v]) - prepared.e[v].value;
        ACC by = prepared.e[v].sum;
        cell.e[v] = narrow(LOGARITHM ? shifted - by : EXP(shifted) * by);
    }
    return cell.word;
}

// The rows of a tile whose sequences lie wholly in it are [inside.begin, inside.end).
INLINE Range inside_of(Cut above, Cut below, Window w) {
    Range inside;
    inside.begin = MIN(above.end - w.row, w.rows);
    inside.end = below.end > w.row + w.rows ? MAX(below.begin - w.row, inside.begin) : w.rows;
    return inside;
}

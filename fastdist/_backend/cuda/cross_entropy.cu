// Softmax cross entropy, with a warp for each row. cross_entropy.py packs the struct.

struct Rows {
    const Real* logits;  // (count, classes), like the gradient
    const Index* labels;
    Real *losses, *gradient;
    Index count, classes;
};

KERNEL cross_entropy(const Rows p) {
    const Index row = (Index(blockIdx.x) * THREADS + threadIdx.x) / 32;
    if (row >= p.count) return;
    const Real* logits = p.logits + row * p.classes;
    const int lane = threadIdx.x % 32;

    Real largest = logits[0];
    for (Index c = lane; c < p.classes; c += 32) largest = logits[c] > largest ? logits[c] : largest;
    for (int distance = 16; distance > 0; distance /= 2) {
        const Real other = __shfl_xor_sync(0xffffffffu, largest, distance);
        largest = other > largest ? other : largest;
    }
    double total = 0;
    for (Index c = lane; c < p.classes; c += 32) total += exp(logits[c] - largest);
    for (int distance = 16; distance > 0; distance /= 2) {
        total += __shfl_xor_sync(0xffffffffu, total, distance);
    }

    const Index label = p.labels[row];
    for (Index c = lane; c < p.classes; c += 32) {
        p.gradient[row * p.classes + c] = exp(logits[c] - largest) / Real(total) - (c == label);
    }
    if (lane == 0) p.losses[row] = log(Real(total)) - (logits[label] - largest);
}

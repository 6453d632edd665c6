// A matrix, the up matrix that goes with it if it is a gate, their biases, and a run of the rows that they multiply.

struct Tile {
    Bytes weights;
    Bytes up;
    DEVICE const float* bias;
    DEVICE const float* up_bias;
    u32 first, count;
};

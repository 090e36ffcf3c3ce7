// A TMA descriptor as the CPU device encodes it: the fields of plan.py's TensorMap. A kernel gets a pointer to it.

struct CpuTensorMap {
    char* address;
    i64 strides[5];  // in bytes; the first is the size of an element
    u32 shape[5];    // axes past the rank have a shape, a box and a step of 1
    unsigned short box[5], steps[5];
    int lower[3], upper[3];  // the corners of an im2col map
    unsigned char rank, swizzle;
    bool im2col;
};

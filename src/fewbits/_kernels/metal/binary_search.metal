// Binary search, a key to a thread. There are no barriers, so the tests can also run it as C++.
#include <metal_stdlib>
using namespace metal;

// A number that orders values as a search does. It is made from the bits, since Apple's GPUs take subnormals for zero
// even in comparisons. Floats have the bits of infinity in `infinity`; for integers it is 0.
template <typename Word> inline long place_of(Word word, long infinity, long is_signed) {
    const ulong sign = ulong(1) << (8 * sizeof(Word) - 1);
    const long magnitude = long(ulong(word) & (sign - 1));
    if (infinity == 0) {
        return ((ulong(word) & sign) != 0) == (is_signed != 0) ? magnitude - long(sign - 1) - 1 : magnitude;
    }
    return magnitude > infinity ? infinity + 1 : (ulong(word) & sign) != 0 ? -magnitude : magnitude;
}

template <typename Word> inline long boundaries_passed(
    device const Word* boundaries, device const long* sorter, Word key, long row, long length,
    long has_sorter, long right, long infinity, long is_signed
) {
    const long wanted = place_of(key, infinity, is_signed);
    long low = 0, high = length;
    while (low < high) {
        const long middle = low + ((high - low) >> 1);
        // A sorter is clamped, since checking it would make the host wait.
        long index = has_sorter != 0 ? sorter[row + middle] : middle;
        index = index < 0 ? 0 : index < length ? index : length - 1;
        const long found = place_of(boundaries[row + index], infinity, is_signed);
        if (found < wanted || (right != 0 && found == wanted)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

#define SEARCH(name, Word, Index)                                                                                   \
    kernel void name(                                                                                               \
        device Index* out [[buffer(0)]], device const Word* boundaries [[buffer(1)]],                               \
        device const Word* keys [[buffer(2)]], device const long* sorter [[buffer(3)]],                             \
        constant long& count [[buffer(4)]], constant long& per_row [[buffer(5)]],                                   \
        constant long& length [[buffer(6)]], constant long& has_sorter [[buffer(7)]],                               \
        constant long& right [[buffer(8)]], constant long& infinity [[buffer(9)]],                                  \
        constant long& is_signed [[buffer(10)]], uint index [[thread_position_in_grid]]                             \
    ) {                                                                                                             \
        if (long(index) < count) {                                                                                  \
            const long row = long(index / uint(per_row)) * length;                                                  \
            out[index] = Index(                                                                                     \
                boundaries_passed(boundaries, sorter, keys[index], row, length, has_sorter, right, infinity, is_signed) \
            );                                                                                                      \
        }                                                                                                           \
    }

// Named by the bytes of a value and of a result.
SEARCH(search_1_4, uchar, int)
SEARCH(search_2_4, ushort, int)
SEARCH(search_4_4, uint, int)
SEARCH(search_8_4, ulong, int)
SEARCH(search_1_8, uchar, long)
SEARCH(search_2_8, ushort, long)
SEARCH(search_4_8, uint, long)
SEARCH(search_8_8, ulong, long)

// The matrix instructions. Each gathers whole matrices from a warp's registers, multiplies them and scatters the sums.
//
// The layouts come from the vendors (docs/emulator.md names the sources) and must never be taken from luce's own
// gpu/matrix/, which they are here to check. A layout says where element `i` of a lane's fragment lies. B is placed
// as its transpose, so that both factors have k as their column.
#include <string.h>

#include <type_traits>

#include "../simt.h"

namespace simt {
namespace {

struct Place {
    int row, column;
};
using Layout = Place (*)(int lane, int i);

// Four lanes share a row of an 8-row tile, with RUN neighbouring elements each. A fragment's further registers hold
// the tile below, if the matrix has 16 ROWS, and then the tiles to the right.
template <int ROWS, int RUN>
constexpr Place mma(int lane, int i) {
    int group = lane / 4, in_group = lane % 4, tile = i / RUN, tiles_down = ROWS / 8;
    return {group + tile % tiles_down * 8, tile / tiles_down * 4 * RUN + in_group * RUN + i % RUN};
}

constexpr Place rdna3_factor(int lane, int i) { return {lane % 16, i}; }
constexpr Place rdna3_sum(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
constexpr Place rdna4_factor(int lane, int i) { return {lane % 16, lane / 16 * 8 + i}; }
constexpr Place rdna4_sum(int lane, int i) { return {lane / 16 * 8 + i, lane % 16}; }

const Fragments& fragments(void* const* lanes, int lane) { return *static_cast<const Fragments*>(lanes[lane]); }

// The first HOLDERS lanes hold the factors; any others must repeat them.
template <class Element, int M, int N, int K, Layout A, Layout B, Layout C, int HOLDERS = LANES>
void product(void* const* lanes) {
    using Sum = std::conditional_t<std::is_integral_v<Element>, int, float>;
    constexpr int A_COUNT = M * K / HOLDERS, B_COUNT = N * K / HOLDERS;
    for (int lane = HOLDERS; lane < LANES; lane++) {
        const Fragments &copy = fragments(lanes, lane), &first = fragments(lanes, lane - HOLDERS);
        if (memcmp(copy.a, first.a, A_COUNT * sizeof(Element)) || memcmp(copy.b, first.b, B_COUNT * sizeof(Element)))
            fault("RDNA3's WMMA needs the same factors in both half-waves, but lanes %d and %d differ", lane - HOLDERS, lane);
    }
    Sum a[M][K], b[K][N], sums[M][N] = {};
    for (int lane = 0; lane < HOLDERS; lane++) {
        const Fragments& mine = fragments(lanes, lane);
        for (int i = 0; i < A_COUNT; i++) a[A(lane, i).row][A(lane, i).column] = static_cast<const Element*>(mine.a)[i];
        for (int i = 0; i < B_COUNT; i++) b[B(lane, i).column][B(lane, i).row] = static_cast<const Element*>(mine.b)[i];
    }
    for (int k = 0; k < K; k++)
        for (int m = 0; m < M; m++)
            for (int n = 0; n < N; n++) sums[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < M * N / LANES; i++) static_cast<Sum*>(fragments(lanes, lane).c)[i] += sums[C(lane, i).row][C(lane, i).column];
}

template <class Element, int M, int K, int RUN = 4 / sizeof(Element)>
constexpr auto mma_product = product<Element, M, 8, K, mma<M, RUN>, mma<8, RUN>, mma<M, 2>>;
template <class Element>
constexpr auto rdna3_product = product<Element, 16, 16, 16, rdna3_factor, rdna3_factor, rdna3_sum, 16>;
template <class Element>
constexpr auto rdna4_product = product<Element, 16, 16, 16, rdna4_factor, rdna4_factor, rdna4_sum>;

}  // namespace

const Collective MMA_M8N8K16_S8 = {"mma.m8n8k16.s8", true, mma_product<int8_t, 8, 16>};
const Collective MMA_M16N8K16_S8 = {"mma.m16n8k16.s8", true, mma_product<int8_t, 16, 16>};
const Collective MMA_M16N8K32_S8 = {"mma.m16n8k32.s8", true, mma_product<int8_t, 16, 32>};
const Collective MMA_M16N8K8_F16 = {"mma.m16n8k8.f16", true, mma_product<_Float16, 16, 8>};
const Collective MMA_M16N8K16_F16 = {"mma.m16n8k16.f16", true, mma_product<_Float16, 16, 16>};
const Collective WMMA_RDNA3_I8 = {"RDNA3 v_wmma_i32_16x16x16_iu8", true, rdna3_product<int8_t>};
const Collective WMMA_RDNA3_F16 = {"RDNA3 v_wmma_f32_16x16x16_f16", true, rdna3_product<_Float16>};
const Collective WMMA_RDNA4_I8 = {"RDNA4 v_wmma_i32_16x16x16_iu8", true, rdna4_product<int8_t>};
const Collective WMMA_RDNA4_F16 = {"RDNA4 v_wmma_f32_16x16x16_f16", true, rdna4_product<_Float16>};

}  // namespace simt

// Single instructions. The matrix layouts are the vendors' documented ones, and share no code with the preludes.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "emulator.h"

namespace emulator {
namespace {

#ifdef __aarch64__
using half = __fp16;
#else
using half = _Float16;
#endif

// A layout gives the place in its matrix of element `i` of a lane's fragment. A is M x K, B is K x N and C is M x N.
struct Place { int row, column; };

// PTX's mma.m16n8k16 for halves, two to a register, and mma.m16n8k32 for bytes, four to a register.
template <int PER_REGISTER> struct Mma {
    static constexpr int LANES = 32, M = 16, N = 8, K = 8 * PER_REGISTER, A = K / 2, B = K / 4, C = 4;
    static Place a(int lane, int i) {
        int number = i / PER_REGISTER;
        return {lane / 4 + number % 2 * 8, lane % 4 * PER_REGISTER + i % PER_REGISTER + number / 2 * (K / 2)};
    }
    static Place b(int lane, int i) {
        return {lane % 4 * PER_REGISTER + i % PER_REGISTER + i / PER_REGISTER * (K / 2), lane / 4};
    }
    static Place c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};

// CDNA's V_MFMA_*_16X16X16 and 16X16X32.
template <int DEPTH> struct Mfma {
    static constexpr int LANES = 64, M = 16, N = 16, K = DEPTH, A = K / 4, B = K / 4, C = 4;
    static Place a(int lane, int i) { return {lane % 16, lane / 16 * A + i}; }
    static Place b(int lane, int i) { return {lane / 16 * B + i, lane % 16}; }
    static Place c(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }
};

// RDNA 3's V_WMMA_*_16X16X16 in a wave of 32, where two lanes hold each element of A and B.
struct Wmma {
    static constexpr int LANES = 32, M = 16, N = 16, K = 16, A = 16, B = 16, C = 8;
    static Place a(int lane, int i) { return {lane % 16, i}; }
    static Place b(int lane, int i) { return {i, lane % 16}; }
    static Place c(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
};

template <class Sum, int ROWS, int COLUMNS> struct Matrix {
    Sum values[ROWS][COLUMNS];
    bool known[ROWS][COLUMNS] = {};

    template <class Element> void set(Place at, const void *fragment, int i) {
        Element element;
        memcpy(&element, (const Element *)fragment + i, sizeof element);
        Sum value = element, &place = values[at.row][at.column];
        if (known[at.row][at.column] && memcmp(&place, &value, sizeof value)) fault("two lanes disagree on an operand");
        place = value, known[at.row][at.column] = true;
    }
};

template <class L, class Element> void multiply(void **operands, unsigned lanes) {
    using Sum = std::conditional_t<std::is_integral_v<Element>, uint32_t, float>;
    if (lanes != L::LANES) fault("a matrix instruction for another width of warp");
    Matrix<Sum, L::M, L::K> a;
    Matrix<Sum, L::K, L::N> b;
    auto fragments = (Fragments **)operands;
    for (int lane = 0; lane < L::LANES; lane++) {
        for (int i = 0; i < L::A; i++) a.template set<Element>(L::a(lane, i), fragments[lane]->a, i);
        for (int i = 0; i < L::B; i++) b.template set<Element>(L::b(lane, i), fragments[lane]->b, i);
    }
    for (int lane = 0; lane < L::LANES; lane++)
        for (int i = 0; i < L::C; i++) {
            auto [row, column] = L::c(lane, i);
            for (int k = 0; k < L::K; k++) ((Sum *)fragments[lane]->c)[i] += a.values[row][k] * b.values[k][column];
        }
}

struct Shuffle { unsigned value, distance, width, result; };

void shuffle(void **operands, unsigned lanes) {
    auto all = (Shuffle **)operands;
    for (unsigned lane = 0; lane < lanes; lane++) {
        if (all[lane]->width != lanes || all[lane]->distance >= lanes) fault("a shuffle for another width of warp");
        all[lane]->result = all[lane ^ all[lane]->distance]->value;
    }
}

// The registers are D, A, B and C, in the order of the instruction's text.
void mma(Instruction instruction, void **registers) {
    uint32_t words[14];
    for (int at = 4; at < 14; at++) memcpy(words + at, registers[at], 4);
    Fragments fragments = {words + 4, words + 8, words + 10};
    together(instruction, &fragments);
    for (int at = 0; at < 4; at++) memcpy(registers[at], words + 10 + at, 4);
}

}  // namespace

unsigned shuffle_xor(unsigned value, unsigned distance, unsigned width) {
    Shuffle own = {value, distance, width};
    together(shuffle, &own);
    return own.result;
}

int dot4(unsigned a, bool a_signed, unsigned b, bool b_signed, int acc) {
    unsigned sum = acc;
    for (int byte = 0; byte < 4; byte++, a >>= 8, b >>= 8)
        sum += (a_signed ? (int8_t)a : (uint8_t)a) * (b_signed ? (int8_t)b : (uint8_t)b);
    return sum;
}

// One statement of inline assembly, whose %0, %1 and so on are at these addresses.
void ptx(const char *text, void **operands) {
    void *r[16];
    int count = 0;
    for (const char *at = text; (at = strchr(at, '%')) && count < 16;) r[count++] = operands[atoi(++at)];
    auto is = [&](const char *opcode, int n) { return count == n && !strncmp(text, opcode, strlen(opcode)); };
    if (is("dp4a.s32.s32 ", 4)) *(int *)r[0] = dot4(*(unsigned *)r[1], true, *(unsigned *)r[2], true, *(int *)r[3]);
    else if (is("cvt.f32.f16 ", 2)) *(float *)r[0] = *(half *)r[1];
    else if (is("cvt.rn.f16.f32 ", 2)) *(half *)r[0] = *(float *)r[1];
    else if (is("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 ", 14)) mma(multiply<Mma<2>, half>, r);
    else if (is("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 ", 14)) mma(multiply<Mma<4>, int8_t>, r);
    else fault("this PTX instruction is not emulated");
}

void mfma_f32_16x16x16_f16(Fragments own) { together(multiply<Mfma<16>, half>, &own); }
void mfma_i32_16x16x16_i8(Fragments own) { together(multiply<Mfma<16>, int8_t>, &own); }
void mfma_i32_16x16x32_i8(Fragments own) { together(multiply<Mfma<32>, int8_t>, &own); }
void wmma_f32_16x16x16_f16(Fragments own) { together(multiply<Wmma, half>, &own); }
void wmma_i32_16x16x16_i8(Fragments own) { together(multiply<Wmma, int8_t>, &own); }

}  // namespace emulator

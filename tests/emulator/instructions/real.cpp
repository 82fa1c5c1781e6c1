/* Floating-point arithmetic. Approximate instructions give the rounded exact result, and a product
 * is never fused with a sum as ptxas may fuse it. */
#include <functional>

#include "tests/emulator/instructions/lanewise.hpp"

namespace emulator {

/* Each of these makes a handler from a function of floats or doubles. */

template <typename T>
struct in_full {
    /* A GPU's arithmetic gives one NaN, and kernels use others as markers. */
    static T tidy(T value) {
        return sizeof(T) == 4 && std::isnan(value) ? std::bit_cast<float>(0x7FFFFFFF) : value;
    }

    template <int... SOURCES, typename Function>
    static handler make(Function) {
        return lanewise<T, decltype((void)SOURCES, T())...>(
            [](auto... values) { return tidy(Function()(values...)); });
    }
};

/* The lower half is right for a single value too. */
template <const small_float &FORMAT>
struct in_halves {
    template <int... SOURCES, typename Function>
    static handler make(Function) {
        return lanewise<uint32_t, decltype((void)SOURCES, uint32_t())...>([](auto... pairs) {
            return FORMAT.encode(Function()(FORMAT.decode(pairs & 0xFFFF)...)) |
                   FORMAT.encode(Function()(FORMAT.decode(pairs >> 16)...)) << 16;
        });
    }
};

template <typename Way>
static handler arithmetic(text name) {
    auto unary = [](auto function) { return Way::template make<1>(function); };
    auto binary = [](auto function) { return Way::template make<1, 2>(function); };
    handler fused = Way::template make<1, 2, 3>([](auto... x) { return std::fma(x...); });
    return look_up(name,
                   {{"add", binary(std::plus<>())},
                    {"sub", binary(std::minus<>())},
                    {"mul", binary(std::multiplies<>())},
                    {"div", binary(std::divides<>())},
                    {"fma", fused},
                    {"min", binary([](auto a, auto b) { return a < b || std::isnan(b) ? a : b; })},
                    {"max", binary([](auto a, auto b) { return a > b || std::isnan(b) ? a : b; })},
                    {"copysign", binary([](auto sign, auto a) { return std::copysign(a, sign); })},
                    {"neg", unary(std::negate<>())},
                    {"abs", unary([](auto a) { return std::fabs(a); })},
                    {"rcp", unary([](auto a) { return 1 / a; })},
                    {"sqrt", unary([](auto a) { return std::sqrt(a); })},
                    {"rsqrt", unary([](auto a) { return 1 / std::sqrt(a); })},
                    {"ex2", unary([](auto a) { return std::exp2(a); })},
                    {"lg2", unary([](auto a) { return std::log2(a); })},
                    {"sin", unary([](auto a) { return std::sin(a); })},
                    {"cos", unary([](auto a) { return std::cos(a); })},
                    {"tanh", unary([](auto a) { return std::tanh(a); })}});
}

/* DIRECTION is -1 for down, 1 for up and 0 for towards zero. */
template <int DIRECTION>
static handler directed(text name) {
    static constexpr auto round = [](long double exact) {
        auto near = (float)exact;
        bool up = DIRECTION ? DIRECTION > 0 : exact < 0;
        return (up ? near < exact : near > exact) ? std::nextafter(near, up ? INFINITY : -INFINITY)
                                                  : near;
    };
    using way = in_full<float>;
    return look_up(name,
                   {{"add", way::make<1, 2>([](long double a, float b) { return round(a + b); })},
                    {"mul", way::make<1, 2>([](long double a, float b) { return round(a * b); })},
                    {"fma", way::make<1, 2, 3>([](long double a, float b, float c) {
                         return round(a * b + c);
                     })}});
}

template <typename T>
static handler comparison(text test) {
    auto is = [](auto function) { return lanewise<bool, T, T>(function); };
    return look_up(test, {{"eq", is(std::equal_to<>())},
                          {"ne", is([](T a, T b) { return a < b || a > b; })},
                          {"lt", is(std::less<>())},
                          {"le", is(std::less_equal<>())},
                          {"gt", is(std::greater<>())},
                          {"ge", is(std::greater_equal<>())},
                          {"equ", is([](T a, T b) { return !(a < b || a > b); })},
                          {"neu", is(std::not_equal_to<>())},
                          {"ltu", is([](T a, T b) { return !(a >= b); })},
                          {"leu", is([](T a, T b) { return !(a > b); })},
                          {"gtu", is([](T a, T b) { return !(a <= b); })},
                          {"geu", is([](T a, T b) { return !(a < b); })},
                          {"num", is([](T a, T b) { return !std::isunordered(a, b); })},
                          {"nan", is([](T a, T b) { return std::isunordered(a, b); })}});
}

static handler select(const request &wanted) {
    const opcode &op = wanted.op;
    data_type type = wanted.draft.type;
    int direction = wanted.choose({"rm", "rz", "rp"}, 3);
    if (op.has("NaN") || op.has("relu") || op.has("sat")) {
        return nullptr;
    }
    if (op.name() == "setp") {
        auto compare = type.bits == 64 ? comparison<double> : comparison<float>;
        return type.format || wanted.draft.operands.size() > 3 ? nullptr : compare(op.parts[1]);
    }
    if (direction < 3) {
        auto make = std::array{directed<-1>, directed<0>, directed<1>}[direction];
        return type.format || type.bits == 64 ? nullptr : make(op.name());
    }
    if (type.format) {
        return type.format == &BF16 ? arithmetic<in_halves<BF16>>(op.name())
                                    : arithmetic<in_halves<F16>>(op.name());
    }
    return type.bits == 64 ? arithmetic<in_full<double>>(op.name())
                           : arithmetic<in_full<float>>(op.name());
}

bool decode_real(request &wanted) {
    handler run = select(wanted);
    if (!run) {
        return false;
    }
    wanted.emit(run);
    if (wanted.op.has("ftz") && wanted.op.has("f32") && wanted.op.name() != "setp") {
        wanted.draft.operands[1] = wanted.draft.operands[0];
        wanted.emit(lanewise<float, float>(
            [](float a) { return std::fabs(a) < 0x1p-126F ? std::copysign(0.0F, a) : a; }));
    }
    return true;
}

} // namespace emulator

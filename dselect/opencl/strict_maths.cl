// Stands before every program. Some drivers add options from the environment that no caller can take away,
// such as -cl-fast-relaxed-math, under which NaN, infinities and rounding are no longer NumPy's.

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma float_control(precise, on)
#elif defined(__FAST_RELAXED_MATH__) || __FINITE_MATH_ONLY__
#error "the driver is set to build with fast maths: remove that option, as from AMD_OCL_BUILD_OPTIONS_APPEND"
#endif
#line 1

// The passes over the data of a float64 batch norm. The host does the algebra for each feature between them.
#include "check/elements.h"

// Add up six moments for each feature, of d = x − center and g = dy: d, d², g, g², g·d and (g·d)².
// A thread takes one column of the [rows][features · plane] tensor, and every `slices`th row.
KERNEL BOUNDS(THREADS, 1) moments(double* sums, const double* centers, const void* x, const void* dy,
                                  i64 type, i64 rows, i64 features, i64 plane, i64 slices) {
    i64 columns = features * plane;
    FOR_EACH(item, columns * slices) {
        i64 feature = feature_of(item, features, plane);
        double mine[6] = {};
        for (i64 i = item; i < rows * columns; i += slices * columns) {
            double d = read(x, type, i) - centers[feature], g = dy ? read(dy, type, i) : 0;
            mine[0] += d, mine[1] += d * d;
            mine[2] += g, mine[3] += g * g;
            mine[4] += g * d, mine[5] += g * d * g * d;
        }
        UNROLL for (int j = 0; j < 6; j++) if (mine[j] != 0) atomic_add(sums + j * features + feature, mine[j]);
    }
}

// Both y and dx are affine in d = x − mean and g = dy, and their slack is affine in |d| and |g|.
struct Affine {
    double mean;
    double constant, per_d, per_g;
    double slack, slack_per_d, slack_per_g;
};

KERNEL BOUNDS(THREADS, 1) compare_affine(Report* report, const void* data, i64 type, i64 count, const void* x,
                                         const void* dy, const Affine* forms, i64 features, i64 plane) {
    Judge judge{int(type)};
    FOR_EACH(i, count) {
        const Affine& form = forms[feature_of(i, features, plane)];
        double d = read(x, type, i) - form.mean, g = dy ? read(dy, type, i) : 0;
        judge(i, read(data, type, i), form.constant + form.per_d * d + form.per_g * g,
              form.slack + form.slack_per_d * magnitude(d) + form.slack_per_g * magnitude(g));
    }
    judge.add_to(report);
}

// Exits with the place of this processor's best instruction set in: baseline, avx2, avx512.
#include "../csrc/processor.h"

int main() { return cib::runs_avx512() ? 2 : cib::runs_avx2() ? 1 : 0; }

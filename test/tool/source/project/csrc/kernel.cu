__global__ void increment(int* values) { values[threadIdx.x] += 1; }

void launch_increment(int* values, int count) { increment<<<1, count>>>(values); }

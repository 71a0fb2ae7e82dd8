int early_add(int left, int right);

extern "C" int add(int left, int right) { return early_add(left, right); }

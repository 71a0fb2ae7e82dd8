int helper_add(int left, int right);

int early_add(int left, int right) { return helper_add(left, right); }

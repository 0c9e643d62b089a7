// mlir-opt, with Plait's dialect and passes.
extern "C" int plait_opt_main(int count, char** arguments);

int main(int count, char** arguments) { return plait_opt_main(count, arguments); }

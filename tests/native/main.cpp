#define CATCH_CONFIG_RUNNER
#include "testing.h"

int main(int argc, char** argv) { return Catch::Session().run(argc, argv); }

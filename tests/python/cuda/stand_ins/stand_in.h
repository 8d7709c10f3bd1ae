// What the stand-in for the driver offers to those for the libraries.
#pragma once

#include <functional>

// Runs a library's work, or adds it to the graph that is being captured.
void enqueue_on_stand_in(const std::function<void()>& work);

# Builds the emulator into $(OUT).

CXXFLAGS = -std=c++17 -O2 -fPIC -fno-semantic-interposition -fno-strict-aliasing -Wall -Wextra -MMD
OBJECTS = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))

all: $(OUT)/libemulator.so $(OUT)/kernel.h

$(OUT)/libemulator.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic-functions -o $@.new $^ -ldl -pthread
	mv $@.new $@

$(OUT)/kernel.h: kernel.h
	cp $< $@.new
	mv $@.new $@

$(OUT)/%.o: %.cpp Makefile
	$(CXX) $(CXXFLAGS) -c -o $@ $<

-include $(OBJECTS:.o=.d)

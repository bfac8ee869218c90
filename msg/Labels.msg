# The model's classes. The three arrays run in step.

uint8[] ids
string[] names
std_msgs/ColorRGBA[] colors

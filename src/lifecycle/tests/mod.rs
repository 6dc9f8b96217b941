mod admission;
mod faults;
mod records;
mod simulator;
mod world;

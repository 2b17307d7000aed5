//! Random draws in which no item comes again before every other has come.

use rand::rngs::StdRng;
use rand::seq::SliceRandom;

pub struct Deck<T: 'static> {
    all: &'static [T],
    left: Vec<&'static T>,
}

impl<T> Deck<T> {
    pub fn of(all: &'static [T]) -> Self {
        Self { all, left: Vec::new() }
    }

    pub fn draw(&mut self, random: &mut StdRng) -> &'static T {
        if self.left.is_empty() {
            self.left.extend(self.all);
            self.left.shuffle(random);
        }
        self.left.pop().unwrap()
    }
}

from gradops._verify.front import verify as verify
